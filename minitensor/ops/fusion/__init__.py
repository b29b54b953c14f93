"""Ops that stand for several others. Only a Graph's passes make them, so they have no gradients."""
