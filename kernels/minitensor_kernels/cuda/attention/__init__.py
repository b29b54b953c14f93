"""Attention in one launch forward and two back, with no score ever in memory.

`passes` has the three kernels, and `scores` what they do to each score. Both are written once, for every `engine`.
`few_queries` has the forward kernel for decoding. `tiling` and `planning` are the host's side.
"""
