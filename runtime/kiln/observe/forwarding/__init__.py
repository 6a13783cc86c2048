"""TensorBoard and Weights & Biases. Each is fed from the event file by a process of its own, so no step waits."""
