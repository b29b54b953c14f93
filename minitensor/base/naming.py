"""What the library calls itself when it prints a dtype, a size or a format."""

library = "minitensor"  # "torch" under the alias, as programs take `str(dtype)` apart


def qualified(name: str) -> str:
    return f"{library}.{name}"
