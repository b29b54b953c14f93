"""Logs that TensorBoard shows. Writing them needs no other package."""

from minitensor.utils.tensorboard.writer import SummaryWriter

__all__ = ["SummaryWriter"]
