"""What an ONNX file or an engine says about itself, read without loading it."""
