"""From PyTorch to a checked graph."""
