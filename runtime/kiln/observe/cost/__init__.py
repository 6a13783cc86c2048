"""What a run cost, and which GPU would have cost less. Imports no torch."""
