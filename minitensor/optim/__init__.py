"""Optimizers, and schedules for their learning rates."""

from typing import TYPE_CHECKING

from minitensor.base.scope import missing as _missing
from minitensor.optim import lr_scheduler, swa_utils
from minitensor.optim.adadelta import Adadelta
from minitensor.optim.adagrad import Adagrad
from minitensor.optim.adam import Adam, AdamW
from minitensor.optim.adam_variants import Adamax, NAdam, RAdam
from minitensor.optim.for_matrices import Adafactor, Muon
from minitensor.optim.lbfgs import LBFGS
from minitensor.optim.optimizer import Optimizer
from minitensor.optim.rmsprop import RMSprop
from minitensor.optim.sgd import SGD

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        raise _missing("module 'minitensor.optim'", name)


__all__ = [
    "LBFGS",
    "SGD",
    "Adadelta",
    "Adafactor",
    "Adagrad",
    "Adam",
    "AdamW",
    "Adamax",
    "Muon",
    "NAdam",
    "Optimizer",
    "RAdam",
    "RMSprop",
    "lr_scheduler",
    "swa_utils",
]
