"""Small helpers that every package may use. Imports no torch."""
