"""A team's own additions: requirements, code, and a matrix to start from."""
