"""Writes a finished model as ONNX, and proves the file against torch."""
