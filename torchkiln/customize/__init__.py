"""Custom images: the user's requirements and code, and the matrix that `init` creates."""
