"""Exact stand-ins for the operators that ONNX or TensorRT 8.5 lack. Each gets the original as its first argument."""
