"""Finding small objects in large frames, by running the model on overlapping parts of them."""
