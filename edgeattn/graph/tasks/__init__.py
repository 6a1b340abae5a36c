"""One file a task: how the graph decodes its extra branch."""
