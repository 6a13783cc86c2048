"""The time outside the training steps."""
