"""Attention whose scores never leave the cache.

`passes` has the forward and the backward kernel, and `scores` what both do to a tile. `few_queries` has those for
decoding. All of them call the routines of `blocks`. `planning` is the host's side, and `arguments` what it hands over.
"""
