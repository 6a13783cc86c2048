"""The runtime inside torchkiln's images. Importing it imports no torch."""
