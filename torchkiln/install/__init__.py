"""An image's environment in a folder, with no Docker and no root."""
