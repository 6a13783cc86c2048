"""The built-in task for images, with any objective."""
