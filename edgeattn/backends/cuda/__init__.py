"""CUDA's driver API, and frames that lie on a GPU."""
