"""What a run leaves: the final model, the summary and its bottleneck."""
