"""For TRL's trainers, which are Transformers' Trainers. Their own metrics, such as rewards, reach the run too."""

from kiln.integrations.transformers import KilnCallback, last_checkpoint

__all__ = ["KilnCallback", "last_checkpoint"]
