"""`cuda.matmul.allow_tf32` under its newer name."""

from minitensor.backends.cuda import matmul

_reduced = "high"  # the name that was last given for TF32


def set_float32_matmul_precision(precision: str) -> None:
    """With "high" or "medium", float32 matrix products on a GPU may round their inputs to TF32."""
    global _reduced
    if precision not in ("highest", "high", "medium"):
        raise ValueError(f"set_float32_matmul_precision: expected 'highest', 'high' or 'medium', not {precision!r}")
    matmul.allow_tf32 = precision != "highest"
    _reduced = "medium" if precision == "medium" else "high"


def get_float32_matmul_precision() -> str:
    """The precision of float32 matrix products on a GPU, at first "highest"."""
    return _reduced if matmul.allow_tf32 else "highest"
