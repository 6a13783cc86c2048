"""The checks that run torch. Only child processes import them, and they use only the API of torch 1.12."""
