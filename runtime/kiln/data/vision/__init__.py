"""Image datasets: indexing, decoding, transforms and augmentation."""
