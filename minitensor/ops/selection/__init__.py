"""Picking and rearranging elements: masks, square brackets, distinct values and diagonals."""
