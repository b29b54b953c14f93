"""Holding a model's linear layers in 8 or 4 bits."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any, Self, TypeVar

from minitensor.base import dtypes, mode
from minitensor.core.grad_mode import no_grad
from minitensor.core.parameter import Parameter, is_lazy
from minitensor.core.tensor import Tensor
from minitensor.module.module import Module
from minitensor.nn.modules.attention import MultiheadAttention
from minitensor.nn.modules.embedding import Embedding
from minitensor.nn.modules.linear import Linear
from minitensor.ops.common.assertions import may_hold
from minitensor.ops.nn.quantized import BITS, Features, bits_of, is_quantized, quantize, quantized_embedding
from minitensor.ops.tensor.creation import arange
from minitensor_kernels.quantizing import LIMIT

Model = TypeVar("Model", bound=Module)
Holders = dict[str, Any]  # the modules that share one weight, by their paths

_LEAST_IMPORTANCE = 0.01  # of the mean, for an input that calibration happened to leave idle


class QuantizedEmbedding(Embedding):
    """What an embedding becomes when the linear layer that it is tied to is quantised."""

    _dtype: dtypes.dtype  # of the results, which follows the model's

    def forward(self, input: Tensor) -> Tensor:
        return quantized_embedding(input, self.weight, _features(self), self._dtype)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        self._dtype = fn(self.weight.new_empty(0, dtype=self._dtype)).dtype
        return super()._apply(fn, recurse)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, bits={bits_of(self.weight)}"


def _features(layer: Any) -> Features:
    if isinstance(layer, Linear):
        return layer.out_features, layer.in_features
    return layer.num_embeddings, layer.embedding_dim


def _holders(caller: str, model: Module) -> list[Holders]:
    """Those of each parameter that is held only under the name of `weight`. The parameters are not kept alive."""
    if not isinstance(model, Module):
        raise TypeError(f"{caller}: expected an nn.Module, not {type(model).__name__}")
    holders, odd = defaultdict[int, Holders](dict), set[int]()
    for path, module in model.named_modules(remove_duplicate=False):
        for name, tensor in (*module._parameters.items(), *module._buffers.items()):
            if name == "weight" and isinstance(tensor, Parameter):
                holders[id(tensor)][path] = module
            else:
                odd.add(id(tensor))
    return [layers for key, layers in holders.items() if key not in odd]


def _can_read_codes(layer: Module) -> bool:
    """A `forward` of its own may expect floats."""
    if type(layer) is Embedding:
        return layer.max_norm is None
    return isinstance(layer, Linear) and type(layer).forward is Linear.forward


def _excluded(model: Module, exclude: Iterable[str]) -> set[Module]:
    modules, found = dict(model.named_modules(remove_duplicate=False)), set[Module]()
    for name in [exclude] if isinstance(exclude, str) else exclude:
        if not (matches := [module for path, module in modules.items() if f".{path}".endswith(f".{name}")]):
            raise ValueError(f"quantize_: exclude has {name!r}, which names no module of this {type(model).__name__}")
        found.update(inner for module in matches for inner in module.modules())
    return found | {module.out_proj for module in modules.values() if isinstance(module, MultiheadAttention)}


def _is_in_range(weight: Tensor) -> bool:
    return not weight.numel() or may_hold((weight.amax().float() < LIMIT) & (weight.amin().float() > -LIMIT))


def _to_quantize(model: Module, exclude: Iterable[str]) -> list[Holders]:
    holders, excluded, chosen = _holders("quantize_", model), _excluded(model, exclude), []
    for layers in holders:
        (path, first), modules = next(iter(layers.items())), layers.values()
        if not any(isinstance(x, Linear) for x in modules) or any(x in excluded for x in modules):
            continue
        if is_lazy(first.weight):
            raise ValueError(f"quantize_: {path or 'the layer'} is lazy, and has no weight yet; call the model first")
        if first.weight.is_floating_point() and all(map(_can_read_codes, modules)):
            if any(first.weight.shape != _features(x) for x in modules):
                shapes = f"{list(first.weight.shape)}, where its features say {list(_features(first))}"
                raise ValueError(f"quantize_: the weight of {path or 'the layer'} has the shape {shapes}")
            if not _is_in_range(first.weight.detach()):
                raise ValueError(
                    f"quantize_: the weight of {path or 'the layer'} has a NaN, or a value beyond {LIMIT:.0e}"
                )
            chosen.append(layers)
    return chosen


def _importances(chosen: Sequence[Holders], calibrate: Callable[[], object]) -> dict[int, Tensor]:
    """By their places in `chosen`, for the weights that are used: each input's mean share of a row's energy.

    Shares, so that the few tokens whose activations are huge do not decide alone.
    """
    totals: dict[int, Tensor] = {}

    def observe(place: int, layer: Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        mode.side_effect("layers cannot be calibrated; quantise the model before it is compiled")
        squares = (args[0] if args else kwargs["input"]).detach().float().square()
        shares = (squares / squares.sum(-1, keepdim=True)).nan_to_num(0.0)
        totals[place] = shares[None].flatten(0, -2).sum(0) + totals.get(place, 0)

    with ExitStack() as hooks, no_grad():
        for place, layers in enumerate(chosen):
            for layer in {x for x in layers.values() if isinstance(x, Linear)}:
                hooks.callback(layer.register_forward_pre_hook(partial(observe, place), with_kwargs=True).remove)
        calibrate()
    if chosen and not totals:
        raise ValueError("quantize_: calibrate called none of the layers that are to be quantised")
    return {place: (x / x.mean()).nan_to_num(1.0) + _LEAST_IMPORTANCE for place, x in totals.items()}


def _replace_weight(layers: Holders, data: Tensor, dtype: dtypes.dtype) -> None:
    """Of all the layers, even after Ctrl-C. `dtype` is that of the values that the data stands for."""
    weight = Parameter(data, requires_grad=False)

    def replace() -> None:
        for layer in layers.values():
            layer.weight = weight
            if isinstance(layer, Embedding) and is_quantized(weight):
                layer._dtype, layer.__class__ = dtype, QuantizedEmbedding
            elif isinstance(layer, QuantizedEmbedding):
                vars(layer).pop("_dtype", None)
                layer.__class__ = Embedding  # type: ignore[assignment]

    try:
        replace()
    except KeyboardInterrupt:
        replace()
        raise


def _quantize_shared(layers: Holders, bits: int, importance: Tensor | None) -> None:
    weight, is_looked_up = next(iter(layers.values())).weight, any(isinstance(x, Embedding) for x in layers.values())
    _replace_weight(layers, quantize(weight, 8) if is_looked_up else quantize(weight, bits, importance), weight.dtype)


def quantize_(
    model: Model, bits: int = 8, *, exclude: Iterable[str] = (), calibrate: Callable[[], object] | None = None
) -> Model:
    """Replace the weight of each `nn.Linear` by frozen codes of 8 or 4 bits with their scales, one at a time.

    Each `weight` becomes an int8 parameter of another shape, so a layer whose weight other code reads must be named in
    `exclude`, by its path or the end of it. A weight that is tied to an `nn.Embedding` stays tied, and takes 8 bits.
    Weights that are quantised already are left as they are, so a second call finishes one that was cut short. Returns
    the model.

    `calibrate` is called once first, and should run the model on typical inputs. The weights that meet the largest
    activations are then kept the most exactly, which at 4 bits can halve the damage.
    """
    if type(bits) is not int or bits not in BITS:
        raise ValueError(f"quantize_: bits must be 8 or 4, not {bits!r}")
    if calibrate is not None and not callable(calibrate):
        raise TypeError(f"quantize_: calibrate must be a function that runs the model, not {type(calibrate).__name__}")
    chosen = _to_quantize(model, exclude)
    importances = {} if calibrate is None else _importances(chosen, calibrate)
    for place, layers in enumerate(chosen):
        _quantize_shared(layers, bits, importances.get(place))
    return model


def dequantize_(model: Model, dtype: dtypes.dtype | None = None) -> Model:
    """Give each quantised layer a frozen weight of floats again, with the values that its codes stand for.

    The dtype is by default that of the model's first floating-point parameter, or else the default. Returns the model.
    """
    holders = _holders("dequantize_", model)
    dtype = dtype or next((x.dtype for x in model.parameters() if x.is_floating_point()), dtypes.get_default_dtype())
    if not (isinstance(dtype, dtypes.dtype) and dtype.is_floating_point):
        raise TypeError(f"dequantize_: expected a floating-point dtype, not {dtype!r}")
    for layers in holders:
        first = next(iter(layers.values()))
        if isinstance(first, Linear | Embedding) and is_quantized(first.weight):
            rows = arange(_features(first)[0], device=first.weight.device)
            _replace_weight(layers, quantized_embedding(rows, first.weight, _features(first), dtype), dtype)
    return model
