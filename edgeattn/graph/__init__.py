"""The one graph form between the steps, and the edits made to it. Needs onnx, but no PyTorch."""
