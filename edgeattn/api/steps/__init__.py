"""What the public functions are made of. Most of these modules load onnx, so they are imported only when needed."""
