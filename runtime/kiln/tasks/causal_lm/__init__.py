"""The task for causal language models: plain text, supervised fine-tuning on conversations, and DPO."""
