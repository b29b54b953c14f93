"""Switches for how a GPU computes, under PyTorch's names. Neither cuDNN nor cuBLAS is used."""

from minitensor.backends import cuda, cudnn, mps

__all__ = ["cuda", "cudnn", "mps"]
