"""Trial steps that yield the Measurements, and leave weights and random state as they were."""
