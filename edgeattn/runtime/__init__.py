"""Running a model on frames and streams. Needs neither PyTorch nor onnx."""
