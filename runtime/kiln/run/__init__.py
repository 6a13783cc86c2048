"""One run from start to end: its folder, its summary, and the steps between them."""
