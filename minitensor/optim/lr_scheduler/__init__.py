"""Schedules for learning rates. Call `step()` after each epoch, or each batch: "epoch" here means one such call.

A schedule that multiplies works from the optimizer's current rates, so two of those on one optimizer combine, and a
rate that is set by hand carries on. The others work from the initial rates.
"""

from minitensor.optim.lr_scheduler.base import LRScheduler
from minitensor.optim.lr_scheduler.composite import ChainedScheduler, SequentialLR, WarmUpLR, WarmupLR
from minitensor.optim.lr_scheduler.cosine import CosineAnnealingLR, CosineAnnealingWarmRestarts, CosineDecayLR
from minitensor.optim.lr_scheduler.cycles import CyclicLR, OneCycleLR
from minitensor.optim.lr_scheduler.factors import ConstantLR, ExponentialLR, LinearLR, MultiStepLR, PolynomialLR, StepLR
from minitensor.optim.lr_scheduler.functions import LambdaLR, MultiplicativeLR
from minitensor.optim.lr_scheduler.plateau import ReduceLROnPlateau

_LRScheduler = LRScheduler  # the name that older programs derive their schedules from

__all__ = [
    "ChainedScheduler",
    "ConstantLR",
    "CosineAnnealingLR",
    "CosineAnnealingWarmRestarts",
    "CosineDecayLR",
    "CyclicLR",
    "ExponentialLR",
    "LRScheduler",
    "LambdaLR",
    "LinearLR",
    "MultiStepLR",
    "MultiplicativeLR",
    "OneCycleLR",
    "PolynomialLR",
    "ReduceLROnPlateau",
    "SequentialLR",
    "StepLR",
    "WarmUpLR",
    "WarmupLR",
]
