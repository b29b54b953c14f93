"""`compile`: a function's forward and backward as two plans, which are one node of ordinary autograd.

function, admission     what a call does: run a plan, trace one, or run eagerly with its modules compiled
structure, results      the objects around the tensors that go in and come out, and how those share memory
tracing, manner, refusals   from a function to one program, what it is told meanwhile, and what stops it
gradients, cutting      its backward, and the cut into two
plan, backward, running, rollback   running them, and taking a run back
"""
