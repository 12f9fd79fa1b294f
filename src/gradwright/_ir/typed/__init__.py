"""IR whose tensors have a known dtype and rank, and sizes that are numbers of the IR."""
