"""Ops over many tensors at once, for optimizers, clipping and loss scaling."""
