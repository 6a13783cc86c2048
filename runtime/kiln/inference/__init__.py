"""What uses a trained model: prediction, chat, evaluation, ONNX export and publishing."""
