"""Prediction and ONNX export, from a finished run."""
