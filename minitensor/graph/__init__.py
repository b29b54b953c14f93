"""`nn.Graph`: a step is traced once, rewritten by passes, and then replayed natively.

tracer, capture     from `build` to a Program, on the storages of `symbols`
ir, verify          what a Program is
passes/             rewrites, and the memory plan
budgeting           fitting one in a budget
executable, plan, sharing   running one
signature, arguments    whether one fits a call's arguments, and its writes to them
sources, mentions, watch, snapshots, streams    the Python state that a trace goes by
effects, guard      what the trace did to that state, and whether it is still the same
training            optimizers, schedules and the loss scale
state, runtime_state, encoding      saving
"""
