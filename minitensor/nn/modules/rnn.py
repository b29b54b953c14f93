"""Recurrent networks over whole sequences."""

import warnings
from collections.abc import Iterator
from typing import Any, ClassVar, NamedTuple

from minitensor.base import devices, dtypes, mode
from minitensor.core.parameter import Parameter
from minitensor.core.tensor import Tensor
from minitensor.nn.modules.rnn_cells import Recurrent, plain_mode
from minitensor.nn.utils.rnn import PackedSequence
from minitensor.ops.nn.dropout import dropout
from minitensor.ops.nn.recurrence import State, recur
from minitensor.ops.tensor.creation import empty, tensor
from minitensor.ops.tensor.joining import cat, stack

# A budget's floor is the largest call, and backward's holds twelve times as much as its steps' outputs. So a call takes
# only a run of the steps, with rows enough for fast products. Each of its steps takes time to plan, once.
# With no backward, a call holds a quarter as much, and there is half as much to plan.
_MOST_RUNS = 16
_WITH_BACKWARD, _WITHOUT_BACKWARD = (1024, 64), (4096, 128)  # a run's least rows, and its most steps


class _Run(NamedTuple):
    """Steps that one op takes. Where sequences end among them, their rows are padded to the first step's batch."""

    steps: int
    batch: int
    rows: int  # that are no padding
    live: Tensor | None = None  # [steps, batch]
    sources: Tensor | None = None  # for each padded row, a row of the input
    places: Tensor | None = None  # the reverse

    @classmethod
    def of(cls, sizes: list[int], device: devices.device) -> "_Run":
        steps, batch = len(sizes), sizes[0]
        if sizes[-1] == batch:
            return cls(steps, batch, steps * batch)
        live, sources, places = [], list[int](), list[int]()
        for step, size in enumerate(sizes):
            live.append([True] * size + [False] * (batch - size))
            sources += *range(len(places), len(places) + size), *range(size, batch)
            places += range(step * batch, step * batch + size)
        return cls(steps, batch, len(places), *(tensor(data, device=device) for data in (live, sources, places)))

    def padded(self, x: Tensor) -> Tensor:
        return (x if self.sources is None else x.index_select(0, self.sources)).unflatten(0, (self.steps, self.batch))

    def unpadded(self, y: Tensor) -> Tensor:
        """A copy, so that joining the runs does not need all of their states at once."""
        return y.flatten(0, 1).clone() if self.places is None else y.flatten(0, 1).index_select(0, self.places)


def _runs(sizes: list[int], device: devices.device) -> Iterator[_Run]:
    """At most half of a run is padding."""
    start, (least_rows, most_steps) = 0, _WITH_BACKWARD if mode.current().grad_enabled else _WITHOUT_BACKWARD
    while start < len(sizes):
        steps = min(max(len(sizes) // _MOST_RUNS, least_rows // max(sizes[start], 1), 1), most_steps)
        if (left := len(sizes) - start) < min(steps + steps // 4, most_steps):  # a stub would pack the weights again
            steps = left
        run = [size for size in sizes[start : start + steps] if 2 * size >= sizes[start]]
        yield _Run.of(run, device)
        start += len(run)


def _reordered(state: State, order: Tensor | None) -> State:
    return state if order is None else tuple(part.index_select(1, order) for part in state)


class RNNBase(Recurrent):
    """What `RNN`, `LSTM` and `GRU` derive from."""

    _defaults: ClassVar[dict[str, Any]] = {
        "proj_size": 0,
        "num_layers": 1,
        "bias": True,
        "batch_first": False,
        "dropout": 0,
        "bidirectional": False,
    }
    mode: str

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        proj_size: int = 0,
        device: devices.DeviceLike | None = None,
        dtype: dtypes.dtype | None = None,
    ) -> None:
        super().__init__(self.mode, input_size, hidden_size, bias)
        name = type(self).__name__
        if num_layers < 1:
            raise ValueError(f"{name}: num_layers must be positive, got {num_layers}")
        if not 0 <= dropout <= 1:
            raise ValueError(f"{name}: dropout must be between 0 and 1, got {dropout}")
        if proj_size and (self.mode != "LSTM" or not 0 < proj_size < hidden_size):
            raise ValueError(
                f"{name}: proj_size={proj_size} needs an LSTM with a greater hidden_size, and to be positive"
            )
        if dropout and num_layers == 1:
            warnings.warn(f"{name}: dropout={dropout} acts between layers, and there is only one", stacklevel=2)
        self.num_layers, self.batch_first, self.dropout = num_layers, batch_first, float(dropout)
        self.bidirectional, self.proj_size = bidirectional, proj_size
        width = proj_size or hidden_size
        for layer in range(num_layers):
            for suffix in (suffixes := self._suffixes(layer)):
                self._add_weights(
                    suffix, width * len(suffixes) if layer else input_size, width, device=device, dtype=dtype
                )
                if proj_size:
                    projection = empty(proj_size, hidden_size, device=device, dtype=dtype)
                    self.register_parameter(f"weight_hr{suffix}", Parameter(projection))
        self.reset_parameters()

    def _suffixes(self, layer: int) -> list[str]:
        """Of the names of a layer's parameters, for each direction."""
        return [f"_l{layer}", f"_l{layer}_reverse"] if self.bidirectional else [f"_l{layer}"]

    def flatten_parameters(self) -> None:
        """Does nothing. In PyTorch it lays the weights out for cuDNN."""

    @property
    def all_weights(self) -> list[list[Tensor]]:
        """The weights and biases of each layer in each direction."""
        names = ["weight_ih", "weight_hh", *["bias_ih", "bias_hh"] * self.bias, *["weight_hr"] * bool(self.proj_size)]
        suffixes = [suffix for layer in range(self.num_layers) for suffix in self._suffixes(layer)]
        return [[getattr(self, name + suffix) for name in names] for suffix in suffixes]

    def _sweep(self, pieces: list[tuple[_Run, Tensor]], initial: State, suffix: str) -> tuple[Tensor, State]:
        """One layer in one direction. Forwards sequences end as it goes, and backwards they join."""
        projection = getattr(self, f"weight_hr{suffix}") if self.proj_size else None
        weights, reverse = self._weights(suffix)._replace(projection=projection).autocast(), suffix.endswith("_reverse")
        direction, outputs, ended = -1 if reverse else 1, [], []
        rows = pieces[::direction][0][0].batch
        state = initial if rows == len(initial[0]) else tuple(part[:rows] for part in initial)
        for run, x in pieces[::direction]:
            if run.batch < rows:
                ended.append(tuple(part[run.batch :] for part in state))
                state = tuple(part[: run.batch] for part in state)
            elif run.batch > rows:
                state = tuple(cat([part, first[rows : run.batch]]) for part, first in zip(state, initial, strict=True))
            # Slices of one tensor, whose gradients backward then adds straight into its own.
            states, rows = recur(self.mode, x, state, weights, run.live, reverse).flatten(0, 1), run.batch
            h, *c = (states[place] for place in range(0 if reverse else run.steps, len(states), run.steps + 1))
            y = states.narrow(0, int(not reverse), run.steps)
            y, h = (y[..., : self.proj_size], h[:, : self.proj_size]) if self.proj_size else (y, h)
            state = h, *c
            outputs.append(run.unpadded(y))
        output = outputs[0] if len(outputs) == 1 else cat(outputs[::direction])
        return output, tuple(map(cat, zip(state, *ended[::-1], strict=True))) if ended else state

    def _layers(self, x: Tensor, sizes: list[int], initial: State) -> tuple[Tensor, State]:
        """`x` has `sizes[0]` rows for the first step, then those of the second, and so on."""
        states, finals, runs = zip(*initial, strict=True), list[State](), list(_runs(sizes, x.device))
        for layer in range(self.num_layers):
            x = dropout(x, self.dropout, self.training) if layer else x
            pieces = [
                (run, run.padded(rows)) for run, rows in zip(runs, x.split([run.rows for run in runs]), strict=True)
            ]
            sweeps = [self._sweep(pieces, next(states), suffix) for suffix in self._suffixes(layer)]
            outputs, ends = zip(*sweeps, strict=True)
            x = cat(outputs, 1) if self.bidirectional else outputs[0]
            finals += ends
        return x, tuple(map(stack, zip(*finals, strict=True)))

    def _first_state(self, input: Tensor, hx: Any, *batch: int) -> State:
        sweeps = self.num_layers * len(self._suffixes(0))
        return self._initial(input, hx, (sweeps, *batch), self.proj_size or self.hidden_size)

    def _of_packed(self, input: PackedSequence, hx: Any) -> tuple[PackedSequence, State]:
        if not self._is_batch(input.data, 2):
            raise RuntimeError(f"{type(self).__name__}: packed data must be a matrix, not {input.data._spec}")
        sizes = input.batch_sizes.tolist()
        initial = _reordered(self._first_state(input.data, hx, sizes[0]), input.sorted_indices)
        data, final = self._layers(input.data, sizes, initial)
        return input._replace(data=data), _reordered(final, input.unsorted_indices)

    def _of_padded(self, input: Tensor, hx: Any) -> tuple[Tensor, State]:
        is_batch = self._is_batch(input, 3)
        x = (input.transpose(0, 1) if self.batch_first else input) if is_batch else input.unsqueeze(1)
        steps, batch, _ = x.shape
        if not steps:
            raise RuntimeError(f"{type(self).__name__}: an input of shape {list(input.shape)} has no steps")
        if not is_batch:
            initial = tuple(part.unsqueeze(1) for part in self._first_state(input, hx))
            output, final = self._layers(input, [1] * steps, initial)
            return output, tuple(part.squeeze(1) for part in final)
        rows, final = self._layers(x.flatten(0, 1), [batch] * steps, self._first_state(input, hx, batch))
        output = rows.unflatten(0, (steps, batch))
        return output.transpose(0, 1) if self.batch_first else output, final

    def forward(self, input: Tensor | PackedSequence, hx: Any = None) -> tuple[Any, Any]:
        output, final = self._of_packed(input, hx) if isinstance(input, PackedSequence) else self._of_padded(input, hx)
        return output, final if self.mode == "LSTM" else final[0]


class LSTM(RNNBase):
    """Long short-term memory, over [L, N, input_size], or [N, L, input_size] with `batch_first`, or [L, input_size].

    A call returns the last layer's `h` at every step, and the final `(h, c)`, each [layers * directions, N, size].
    It may be given the first `(h, c)`. With `proj_size`, `h` is projected to that size at each step. A
    `PackedSequence` gives a packed output, and the state at each sequence's own end.
    """

    mode = "LSTM"


class GRU(RNNBase):
    """Gated recurrent units. It is called as `LSTM` is, but its state is `h` alone."""

    mode = "GRU"


class RNN(RNNBase):
    """Elman's network, with a `nonlinearity` of "tanh" or "relu". It is called as `GRU` is."""

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        nonlinearity: str = "tanh",
        *args: Any,
        **options: Any,
    ) -> None:
        self.mode, self.nonlinearity = plain_mode("RNN", nonlinearity), nonlinearity
        super().__init__(input_size, hidden_size, num_layers, *args, **options)
