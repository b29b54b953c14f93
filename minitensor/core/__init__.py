"""Tensors, their history, and `apply`, which dispatches every op."""
