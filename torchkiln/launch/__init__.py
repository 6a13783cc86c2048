"""Starting an image, here or on a platform."""
