"""Text classification and causal language modeling."""
