"""Arithmetic, functions of elements, reductions and products."""
