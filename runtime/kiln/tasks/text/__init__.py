"""The built-in task for text, with any objective."""
