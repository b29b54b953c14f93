"""Compile CUDA kernels ahead of time, with no GPU: `python -m minitensor.cuda.build sm_90`.

It builds the kernels of a ResNet-50 training step, eager and in a Graph, those of the self-checks, and every kernel
that the cache holds for another architecture. They go to the kernel cache, which MINITENSOR_CACHE names and which can
be copied to another machine.
"""

import argparse
import re
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager

from tqdm import tqdm

from minitensor.amp import autocast
from minitensor.base import dtypes
from minitensor.base.devices import device
from minitensor.core.tensor import Tensor
from minitensor.cuda import checks, self_check
from minitensor.graph.graph import Graph
from minitensor.module.module import Module
from minitensor.nn.functional import cross_entropy
from minitensor.ops.tensor.creation import empty, zeros
from minitensor.optim import SGD
from minitensor.vision.models import resnet50
from minitensor.vm import runtime, verdicts
from minitensor_kernels import cache
from minitensor_kernels.cache import Kernel
from minitensor_kernels.cuda import toolchain
from minitensor_kernels.cuda.driver import CudaError, CudaUnavailableError
from minitensor_kernels.cuda.emulator import EmulatedDriver

__all__ = ["main"]

_GPU = device("cuda", 0)
_PRECISIONS = None, dtypes.float16, dtypes.bfloat16


class _Training(Graph):
    def __init__(self, half: dtypes.dtype | None) -> None:
        super().__init__()
        self.model = resnet50().to(_GPU)
        self.add_optimizer(_optimizer_of(self.model))
        self.config.enable_amp(half is not None, dtype=half or dtypes.float16)

    def build(self, images: Tensor, labels: Tensor) -> Tensor:
        loss = cross_entropy(self.model(images), labels)
        loss.backward()
        return loss


def _optimizer_of(model: Module) -> SGD:
    return SGD(model.parameters(), lr=0.1, momentum=0.9, weight_decay=1e-4)


def _images_and_labels(batch: int) -> tuple[Tensor, Tensor]:
    return empty(batch, 3, 224, 224, device=_GPU), zeros(batch, dtype=dtypes.int64, device=_GPU)


def resnet50_step(batch: int, half: dtypes.dtype | None) -> Callable[[], None]:
    """A training step at 224 px, on whatever the images' memory holds."""
    model = resnet50().to(_GPU)
    optimizer, (images, labels) = _optimizer_of(model), _images_and_labels(batch)

    def step() -> None:
        optimizer.zero_grad()
        with autocast("cuda", dtype=half, enabled=half is not None):
            loss = cross_entropy(model(images), labels)
        loss.backward()
        optimizer.step()

    return step


def loaded_kernels() -> list[Kernel]:
    return list(runtime.cuda.executor(_GPU).queue.functions)


def _idle_gpu(architecture: int) -> AbstractContextManager[None]:
    return runtime.using_driver(EmulatedDriver(capability=divmod(architecture, 10), run_kernels=False, pooling=True))


def hot_kernels(architecture: int, batch: int = 64) -> list[Kernel]:
    """Those that an eager ResNet-50 step launches, in float32 and under autocast."""
    with _idle_gpu(architecture):
        for half in _PRECISIONS:
            resnet50_step(batch, half)()
        return loaded_kernels()


def _build_steps(architecture: int, batch: int) -> None:
    hot_kernels(architecture, batch)
    with _idle_gpu(architecture):
        for half in _PRECISIONS:
            _Training(half)(*_images_and_labels(batch))
        for family in verdicts.FAMILIES:
            for check in checks.checks_of(family):
                self_check.prebuild(family, check)


def _architecture(name: str) -> int:
    match = re.fullmatch(r"sm_(\d{2,3})", name)
    if not match or int(match[1]) < toolchain.OLDEST_ARCHITECTURE:
        raise argparse.ArgumentTypeError(f"{name!r} is not sm_{toolchain.OLDEST_ARCHITECTURE} or a later architecture")
    return int(match[1])


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m minitensor.cuda.build", description=__doc__)
    parser.add_argument("architecture", type=_architecture, help="such as sm_75 (T4), sm_80 (A100) or sm_90 (H100)")
    parser.add_argument("--batch", type=int, nargs="*", default=[64], help="the steps' batch sizes (default: 64)")
    args = parser.parse_args(argv)
    try:
        for batch in args.batch:
            _build_steps(args.architecture, batch)
        kernels = [kernel for kernel in toolchain.cached_kernels() if toolchain.can_run(kernel, args.architecture)]
        for kernel in tqdm(kernels, desc=f"sm_{args.architecture}", unit="kernel", leave=False, disable=None):
            toolchain.binary_of(kernel, args.architecture)
    except (CudaError, CudaUnavailableError, ValueError) as error:
        sys.exit(f"error: {error}")
    print(f"{len(kernels)} kernels for sm_{args.architecture} are in {cache.folder()}")


if __name__ == "__main__":
    main()
