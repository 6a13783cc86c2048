"""Real work for torch. Only child processes import these, and they keep to what torch 1.12 has."""
