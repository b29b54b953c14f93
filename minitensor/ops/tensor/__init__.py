"""Making, copying, viewing, indexing and joining tensors."""
