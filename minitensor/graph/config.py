"""The settings of a Graph, and of a module within one."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from minitensor.base import dtypes
from minitensor.base.scope import missing
from minitensor.base.spec import integer
from minitensor.module.module import Module
from minitensor.vm.budgets import Size, parse_size


class GraphConfig:
    """`graph.config`. A change after the first call makes the next one compile again."""

    def __init__(self) -> None:
        self._amp_dtype: dtypes.dtype | None = None
        self._fuses = True
        self._accumulation_steps = 1
        self._budget: Size = None

    def enable_amp(self, mode: bool = True, *, dtype: dtypes.dtype = dtypes.float16) -> None:
        """Compute as under `autocast`, on every device. Weights stay float32."""
        if dtype not in (dtypes.float16, dtypes.bfloat16):
            raise ValueError(f"enable_amp: dtype must be float16 or bfloat16, not {dtype!r}")
        self._amp_dtype = dtype if mode else None

    def enable_fusion(self, mode: bool = True) -> None:
        """Without fusion, and without folding batch norm into convolution, every bit is eager mode's."""
        self._fuses = bool(mode)

    def set_gradient_accumulation_steps(self, value: int) -> None:
        """Cut each call's inputs into this many parts along dimension 0, and update once by the mean gradient."""
        if (steps := integer("set_gradient_accumulation_steps", "value", value)) < 1:
            raise ValueError(f"set_gradient_accumulation_steps: value must be at least 1, not {steps}")
        self._accumulation_steps = steps

    def set_memory_budget(self, budget: int | str | None) -> None:
        """Keep all that a call uses on a device within so many bytes, by computing some results twice.

        It takes the sizes that `remat.set_budget` does. "auto" goes by what is free as each plan is made.
        """
        self._budget = parse_size("set_memory_budget", budget)

    def _accept_hint(self, *setting: Any, **named: Any) -> None:
        """OneFlow's switch changes only speed or memory. Here the passes decide that for themselves."""

    allow_fuse_model_update_ops = allow_fuse_add_to_output = allow_fuse_cast_scale = _accept_hint
    enable_multi_tensor_update = enable_fused_model_update_cast = enable_cudnn_conv_heuristic_search_algo = _accept_hint
    set_outputs_buffer_size = enable_straighten_algorithm = _accept_hint
    enable_compress_memory = enable_choose_best_memory_allocation = _accept_hint

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any:
            raise missing("GraphConfig", name)


class GraphModule:
    """`module.to(GraphModule)`. With `activation_checkpointing`, a Graph runs the module again in backward."""

    __slots__ = ("_module",)

    def __init__(self, module: Module) -> None:
        self._module = module

    @classmethod
    def _of_module(cls, module: Module) -> GraphModule:
        return cls(module)

    @property
    def activation_checkpointing(self) -> bool:
        return self._module._is_checkpointed

    @activation_checkpointing.setter
    def activation_checkpointing(self, value: bool) -> None:
        self._module._is_checkpointed = bool(value)

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any:
            raise missing("GraphModule", name)
