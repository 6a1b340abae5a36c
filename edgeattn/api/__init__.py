"""The public functions: the one place where stages are joined and guarded. Each module imports without any extra."""
