"""Complex numbers as pairs of real ones, and Fourier transforms. Importing it registers the rules for lowering."""

from minitensor.ops.complex import arithmetic, moving, totals

__all__ = ["arithmetic", "moving", "totals"]
