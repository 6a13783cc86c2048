"""Trains every architecture of Transformers' auto classes, and a model of each timm family."""
