"""What each --optimizer needs by default. Imports no torch."""

from dataclasses import dataclass


@dataclass(frozen=True)
class OptimizerDefaults:
    lr_factor: float
    """Its default learning rate, as a multiple of AdamW's."""
    weight_decay: float
    """Far lower where it is an L2 penalty, and not decoupled."""
    has_fused_kernel: bool = False
    takes_sharded_weights: bool = True


OPTIMIZERS = {
    "adamw": OptimizerDefaults(1, 0.05, has_fused_kernel=True),
    "adamw-8bit": OptimizerDefaults(1, 0.05, takes_sharded_weights=False),
    "adam": OptimizerDefaults(1, 0, has_fused_kernel=True),
    "sgd": OptimizerDefaults(10, 1e-4, has_fused_kernel=True),
    "rmsprop": OptimizerDefaults(0.5, 0),
    "adafactor": OptimizerDefaults(1, 0.05, takes_sharded_weights=False),
    "lamb": OptimizerDefaults(5, 0.05),
    "lion": OptimizerDefaults(0.2, 0.25),
}
