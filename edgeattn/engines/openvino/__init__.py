"""Finding the form of a model that OpenVINO runs quickest on this CPU, and still runs right."""
