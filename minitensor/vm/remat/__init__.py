"""The rematerialising device: it keeps to a budget by dropping results, and computing them again when they are needed.

values        what a storage holds at one time, and the recipe that makes it again
policy        which value to drop
resident_set  getting values into the arena: evicting, moving, spilling and replaying
executor      running calls, and the storages that tensors see
"""
