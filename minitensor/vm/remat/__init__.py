"""Keeps a device to a budget. A value that has no room is dropped and made again, or written out and read back.

values        what a storage holds at one time, and the recipe that makes it again
schedule      when each value will next be read, going by the last step
policy        which value to take out, and how
transfers     the reads and writes that are under way
resident_set  getting values into the arena: evicting, moving and reading
replays       making absent values again
lifetimes     when values and recipes are let go
addresses     pins, loans and mappings, for code that needs an address that holds
lookahead     reading ahead and writing behind, so that kernels hide the transfers
storage       what tensors see
executor      running calls
"""
