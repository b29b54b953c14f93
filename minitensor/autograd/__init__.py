"""Automatic differentiation."""

from minitensor.autograd import functional, graph
from minitensor.autograd import grad_mode as grad_mode
from minitensor.autograd.anomaly_mode import detect_anomaly, set_detect_anomaly
from minitensor.autograd.engine import backward, grad
from minitensor.autograd.function import Function
from minitensor.autograd.gradcheck import GradcheckError, gradcheck, gradgradcheck
from minitensor.autograd.variable import Variable
from minitensor.core.grad_mode import enable_grad, no_grad, set_grad_enabled

__all__ = [
    "Function",
    "GradcheckError",
    "Variable",
    "backward",
    "detect_anomaly",
    "enable_grad",
    "functional",
    "grad",
    "gradcheck",
    "gradgradcheck",
    "graph",
    "no_grad",
    "set_detect_anomaly",
    "set_grad_enabled",
]
