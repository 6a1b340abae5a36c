"""Building, checking and caching TensorRT engines."""
