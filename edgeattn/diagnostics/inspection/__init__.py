"""What is inside a checkpoint, an ONNX file or an engine. Only checkpoints need PyTorch."""
