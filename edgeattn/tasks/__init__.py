"""One file a task: from a model's outputs to its results."""
