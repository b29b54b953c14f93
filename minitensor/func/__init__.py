"""Functions that make functions: batched ones, and derivatives."""

from minitensor.func.derivatives import grad, grad_and_value, hessian, jacfwd, jacrev, jvp, vjp
from minitensor.func.mapping import vmap
from minitensor.func.modules import functional_call, stack_module_state

__all__ = [
    "functional_call",
    "grad",
    "grad_and_value",
    "hessian",
    "jacfwd",
    "jacrev",
    "jvp",
    "stack_module_state",
    "vjp",
    "vmap",
]
