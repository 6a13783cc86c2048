"""What a run cost, and which card would have cost less. Imports no torch."""
