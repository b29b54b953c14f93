"""The record that holds everything about one op."""

from __future__ import annotations

import enum
import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

from minitensor.base import dtypes
from minitensor.base.dtypes import dtype
from minitensor.base.remembering import plain_types
from minitensor.base.spec import Spec

REGISTRY: dict[str, Op] = {}

# What autocast does to an op's inputs: nothing, or cast them to half precision, to the widest of their dtypes, to
# float32, or to float32 on CUDA alone. An op that writes in place is always "keep".
Amp = Literal["keep", "lower", "widest", "float32", "float32_on_cuda"]


class Order(enum.Enum):
    """What an op does about storages that privately lie channels-last."""

    STANDARD = "reads a row-major copy of such an input, and writes row-major"
    ANY = "reads either order, and writes row-major"
    KEEP = "reads either order, and writes channels-last if an input is"
    CHANNELS_LAST = "reads either order, and writes channels-last"


class Rule(NamedTuple):
    targets: tuple[int, ...]  # the inputs whose gradients it returns
    function: Callable[..., Any]
    parameters: tuple[str, ...]


def elements_moved(outputs: tuple[Spec, ...], inputs: tuple[Spec | None, ...], *attrs: Any) -> int:
    return sum([spec.numel for spec in (*outputs, *inputs) if spec])


@dataclass(eq=False, repr=False, slots=True)
class Op:
    """An op. Lists of names are written as one string, separated by spaces.

    `infer(*input specs, *attrs)` checks a call and gives the outputs' specs, and `kernel(plan, *outputs, *inputs,
    *attrs)` describes the work. A view has no kernel: its `infer` gives a spec and an offset in elements.

    `grad` maps the names of inputs to the rule for their gradients. A rule asks for what it needs by the names of its
    parameters: `g` (the gradient of the first output, the only one that has any), an input, an output, an attribute,
    `specs` (of the inputs) or `needs` (which of its gradients are wanted). Only the tensors that a wanted rule asks for
    are saved. A gradient may come back broadcast or in another dtype, and the engine fits it.
    """

    name: str
    inputs: str  # "*name" takes any number of tensors
    infer: Callable[..., Any]
    kernel: Callable[..., None] | None
    grad: Mapping[str, Callable[..., Any]] = field(default_factory=dict)
    attrs: str = ""  # hashable values that select code; a number that may change between calls is an input instead
    outputs: str = "out"
    numbers: str = ""  # inputs that may be Python numbers
    optional: str = ""  # inputs that may be None
    # How many of the first inputs are overwritten, and serve as the outputs. It may be a function of the attrs.
    mutates: int | Callable[..., int] = 0
    order: Order = Order.STANDARD
    compute: Callable[..., dtype] | None = None  # from the input specs, the dtype in which the kernel is to read them
    fault: Callable[..., Exception] | None = None  # from a bad value that the kernel met, the input specs and attrs
    cost: Callable[..., int] = elements_moved  # from the output specs, input specs and attrs, a count of operations
    amp: Amp = "keep"
    # For fusion: whether one last `map` writes its only output, and the inputs that it can take as expressions.
    ends_in_map: bool = False
    takes_expressions: str = ""
    widens: str = ""  # inputs that it takes in half precision too where it computes in float32, with no cast before it
    tags: Callable[..., tuple[Spec | None, ...]] | None = None  # from the attrs, its outputs' tags, whatever `order` is
    only_moves: bool = False  # whether it leaves elements as they are, so that it can serve any dtype
    # A host op has no kernel to describe. Python runs it, in place of an executor: `host(call, operands)`.
    host: Callable[..., Any] | None = None
    poll: Callable[[], None] | None = None  # to call often, while it has work under way on its target
    rules: tuple[Rule, ...] = field(init=False)
    is_variadic: bool = field(init=False)

    def __post_init__(self) -> None:
        if REGISTRY.setdefault(self.name, self) is not self:
            raise ValueError(f"two ops are named {self.name}")
        names, self.is_variadic = self.inputs.split(), self.inputs.startswith("*")
        self.rules = tuple(
            Rule(tuple(map(names.index, targets.split())), rule, tuple(inspect.signature(rule).parameters))
            for targets, rule in self.grad.items()
        )

    def __repr__(self) -> str:
        return f"<op {self.name}>"

    def in_place(self) -> Op:
        """The same op, writing its result over its first input."""

        def infer(target: Spec, *rest: Any) -> Spec:
            result = self.infer(target, *rest)
            if result.shape != target.shape:
                raise RuntimeError(f"a result of shape {list(result.shape)} does not fit into {list(target.shape)}")
            if not dtypes.can_cast(result.dtype, target.dtype):
                raise RuntimeError(f"a result of dtype {result.dtype.name} cannot be stored as {target.dtype.name}")
            return target

        numbers = " ".join(name for name in self.numbers.split() if name != self.inputs.split()[0])
        return replace(self, name=f"{self.name}_", infer=infer, mutates=1, numbers=numbers, amp="keep")


plain_types.add(Op)
