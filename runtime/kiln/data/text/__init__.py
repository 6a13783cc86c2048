"""Text datasets: the token index, and batches read from it."""
