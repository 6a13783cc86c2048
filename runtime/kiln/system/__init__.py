"""The machine, its environment, the start check and the image manifest. Imports no torch."""
