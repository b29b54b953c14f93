"""`Module`, with its hooks, its state dict and its casts. It lies below `graph`, and the layers of `nn` above."""
