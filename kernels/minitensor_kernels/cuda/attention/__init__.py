"""Attention in one launch forward and two back, with no score ever in memory.

`passes` has the three kernels, and `scores` what they do to each score. Both are written once, for every `engine`.
`tiling` and `planning` are the host's side.
"""
