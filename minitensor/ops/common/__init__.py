"""What the ops of every family are built from."""
