"""Chat fine-tuning, against TRL."""
