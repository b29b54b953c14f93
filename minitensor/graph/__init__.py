"""`nn.Graph`: a step is traced once, rewritten by passes, and then replayed natively.

tracer, attempt     from a function to a Program, on the storages of `symbols`
capture             the same for `build`, with the update after it
ir, verify          what a Program is
passes/             rewrites, and the memory plan
budgeting           fitting one in a budget
executable, plan, sharing   running one
signature, arguments, aliasing    whether one fits a call's arguments, and its writes to them
sources, mentions, watch, snapshots, streams    the Python state that a trace goes by
effects, guard, stamps    what the trace did to that state, and whether it is still the same
training            optimizers, schedules and the loss scale
state, runtime_state, encoding      saving
compiled/           `compile`, which has the same tracer, guard and passes
"""
