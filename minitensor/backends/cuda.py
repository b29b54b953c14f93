"""`matmul.allow_tf32`, at first False, lets float32 matrix products on a GPU round their inputs to TF32."""

from minitensor.backends.flags import precision_switch, tf32_switch

__all__ = ["is_built", "matmul"]


def is_built() -> bool:
    """Always True: there is one build, and `cuda.is_available` tells whether a GPU can be used."""
    return True


class _Matmul:
    __slots__ = ()
    allow_tf32 = tf32_switch("matmul")
    fp32_precision = precision_switch("matmul")


matmul = _Matmul()
