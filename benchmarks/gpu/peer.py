"""PyTorch's side: on the GPU beside ours, or in a rehearsal on the CPU."""

import contextlib
import functools
import importlib
from unittest import mock

import minitensor as flow
from benchmarks.gpu.timing import Work

ATTENTION_BACKENDS = "CUDNN_ATTENTION", "FLASH_ATTENTION", "EFFICIENT_ATTENTION"


class _NoTurnError(Exception):
    """A function has been compiled, and must not run yet."""


class Peer:
    def __init__(self, trial):
        self._trial, self.torch = trial, importlib.import_module("torch")
        self.device = "cuda" if trial.on_gpu else "cpu"
        self.torch.backends.cudnn.benchmark = True
        if trial.on_gpu:  # the default stream cannot be captured
            self.torch.cuda.set_stream(self.torch.cuda.Stream())

    def view(self, x):
        """Our tensor as PyTorch's. On a GPU they share memory."""
        flow.cuda.synchronize()
        theirs = self.torch.from_dlpack(x.detach() if self._trial.on_gpu else x.detach().cpu())
        return theirs.requires_grad_(x.requires_grad)

    def error(self, ours, theirs):
        """The norm of the difference, as a share of PyTorch's."""
        ours, theirs = self.view(ours).detach().float(), theirs.detach().float()
        return ((ours - theirs).norm() / theirs.norm()).item()

    def captured(self, function, count=1):
        """As a CUDA graph. It must have run before, for the libraries to choose their kernels."""
        if not self._trial.on_gpu:
            return Work(function, count, self.torch)
        self.torch.cuda.synchronize()
        graph = self.torch.cuda.CUDAGraph()
        graph.capture_begin(capture_error_mode="relaxed")
        try:
            results = function()
        finally:
            graph.capture_end()
        return Work(lambda: graph.replay() or results, count, self.torch)

    @contextlib.contextmanager
    def attention_backends(self, *names):
        """Attention takes the first of these that can run it."""
        attention = importlib.import_module("torch.nn.attention")
        backends = [getattr(attention.SDPBackend, name) for name in (names if self._trial.on_gpu else ["MATH"])]
        with attention.sdpa_kernel(backends, set_priority=True):
            yield

    def compiled(self, function):
        """Under Inductor. Outside a turn, a call of it only compiles: see `compile_ahead`."""

        def backend(module, examples):
            inductor = importlib.import_module("torch._inductor.compile_fx")
            run = inductor.compile_fx(module, examples) if self._trial.on_gpu else module.forward
            return functools.partial(self._run_in_turn, run)

        return self.torch.compile(function, backend=backend, fullgraph=True, dynamic=False)

    def _run_in_turn(self, run, *inputs):
        if not self._trial.has_turn:
            raise _NoTurnError
        return run(*inputs)

    def compile_ahead(self, step):
        """Compile a step's forward and backward while other cases have the GPU. What Inductor times takes a turn."""
        benchmarker = importlib.import_module("torch._inductor.runtime.benchmarking").benchmarker
        benchmark = benchmarker.benchmark_gpu

        def benchmark_in_turn(*arguments, **options):
            with self._trial.turn():
                return benchmark(*arguments, **options)

        with (
            importlib.import_module("torch._functorch.config").patch(force_non_lazy_backward_lowering=True),
            mock.patch.object(benchmarker, "benchmark_gpu", benchmark_in_turn),
            contextlib.suppress(_NoTurnError),
        ):
            step()
