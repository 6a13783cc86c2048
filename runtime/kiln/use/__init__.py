"""What a finished run is for: predictions, and export to ONNX."""
