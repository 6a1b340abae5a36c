"""What a machine and a model can do: `bench`, `doctor` and `inspect`."""
