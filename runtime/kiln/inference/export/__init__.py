"""Exports a trained model to ONNX, and verifies the file against PyTorch."""
