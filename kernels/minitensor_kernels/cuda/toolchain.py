"""From a kernel's key to its PTX and cubin, through Numba-CUDA and ptxas. It needs neither a GPU nor a driver.

The compilers' versions are no part of a cache entry's name. The extra pins them, and cubins that were built ahead must
serve a machine that has other versions, or none.
"""

import ast
import functools
import importlib
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import threading
from collections.abc import Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest import mock

from minitensor_kernels import cache
from minitensor_kernels.cache import Kernel
from minitensor_kernels.cuda import arguments, ptx
from minitensor_kernels.cuda.driver import TENSOR_MAP_ALIGNMENT, TENSOR_MAP_BYTES, Binary, CudaUnavailableError
from minitensor_kernels.emit import Value

OLDEST_ARCHITECTURE = 75

_NEEDS_THE_EXTRA = 'compiling CUDA kernels needs the cuda extra: run pip install ".[cuda]" in a clone of minitensor'
_MAP_ADDRESS = "mov.b64 $0, {};\ncvta.param.u64 $0, $0;"

_compiling = threading.RLock()


def _entry_name(kernel: Kernel, architecture: int) -> str:
    return cache.entry_name(kernel, "cuda.toolchain", f"sm_{architecture}")


@functools.cache
def binary_of(kernel: Kernel, architecture: int) -> Binary:
    """The kernel's variant is the outline of its arguments, `add_grid`'s options, and then its builder's own."""
    name = _entry_name(kernel, architecture)

    def compile_it() -> bytes:
        key = repr(tuple(kernel))
        assert ast.literal_eval(key) == kernel, "`cached_kernels` must be able to read it back"
        with _compiling:
            _check_known(architecture)
            text = _to_ptx(kernel, architecture)
            text = text.replace(re.findall(r"\.entry (\w+)", text)[0], name)
            target = f"sm_{architecture}{'a' * ('wgmma' in text)}"  # the letter admits what later GPUs lack
            text = re.sub(r"(?<=\.target )sm_\d+", target, text)
            cubin, report = _assemble(text, target)
        return json.dumps([key, architecture, text, report]).encode() + b"\0" + cubin

    texts, _, cubin = cache.fetch(name, compile_it).partition(b"\0")
    _, _, text, report = json.loads(texts)
    return Binary(name, text, cubin, report)


def cached_kernels() -> set[Kernel]:
    """Every kernel that the cache holds for some architecture, leaving out those of other versions of the source."""
    kernels = set()
    for path in cache.folder().glob("cuda_*"):
        content = cache.read(path.name) or b""
        if content.startswith(b"[\"('cuda."):
            key, architecture, *_ = json.loads(content.partition(b"\0")[0])
            if _entry_name(kernel := Kernel(*ast.literal_eval(key)), architecture) == path.name:
                kernels.add(kernel)
    return kernels


def can_run(kernel: Kernel, architecture: int) -> bool:
    _, (_, _, cluster, _), *variant = kernel.variant
    if kernel.family.startswith("cuda.hopper") or "wgmma" in variant or cluster > 1:
        return architecture == ptx.HOPPER
    return architecture >= ptx.AMPERE or not (kernel.builder == "build_on_tensor_cores" or "mma" in variant)


@functools.cache
def _numba_cuda() -> Any:
    try:
        importlib.import_module("numba_cuda")
    except ImportError:
        raise CudaUnavailableError(_NEEDS_THE_EXTRA) from None
    numpy = importlib.import_module("numpy")
    if not hasattr(numpy, "row_stack"):  # gone in NumPy 2.5, but numba-cuda 0.30 still overloads it
        numpy.row_stack = lambda arrays: numpy.vstack(arrays)  # type: ignore[attr-defined]
    return importlib.import_module("numba.cuda")


def _ptxas(*options: str) -> subprocess.CompletedProcess[str]:
    """That of the extra, or else that of a CUDA toolkit on the path."""
    wheels = (os.path.join(folder, "nvidia", "cu13", "bin") for folder in sys.path)
    if not (program := shutil.which("ptxas", path=os.pathsep.join([*wheels, *os.get_exec_path()]))):
        raise CudaUnavailableError(_NEEDS_THE_EXTRA)
    return subprocess.run([program, *options], stdin=subprocess.DEVNULL, capture_output=True, text=True)


@functools.cache
def _check_known(architecture: int) -> None:
    _numba_cuda()
    if f"'sm_{architecture}'" not in _ptxas("--help").stdout:
        raise CudaUnavailableError(f"the CUDA toolkit of the cuda extra cannot compile for sm_{architecture}")


def _to_ptx(kernel: Kernel, architecture: int) -> str:
    cuda, (outline, (threads, resident, cluster, fast_maths), *variant) = _numba_cuda(), kernel.variant
    from numba import types
    from numba.cuda.extending import intrinsic

    count = arguments.word_count(outline)
    maps = [f"tensor_map_{place}" for place in range(arguments.count_of("tensor map", outline))]
    signature = types.void(types.UniTuple(types.int64, count))

    def generate(context: Any, builder: Any, _: Any, parameters: Any) -> Any:
        own = ptx.Builder(builder.block)
        thread = ptx.Thread(own, architecture, fast_maths)
        words = (Value(thread, own.extract_value(parameters[0], place), "int64") for place in range(count))
        addresses = (thread.instruction(_MAP_ADDRESS.format(name), ["int64"], [], "pure")[0] for name in maps)
        kernel._replace(variant=(thread, arguments.rebuild(thread, outline, words, addresses), *variant)).build()
        start, end = builder.block, own.block
        if not thread.has_waited:
            own.position_at_start(start)
            thread.wait_for_kernel_ahead()
        builder.position_at_end(end)
        return context.get_dummy_value()

    body = intrinsic(lambda typing, words: (signature, generate))

    def entry(words: Any) -> None:
        body(words)

    capability = divmod(architecture, 10)
    # Numba-CUDA asks the driver about the current device whenever it types a call.
    with mock.patch("numba.cuda.dispatcher.get_current_device", lambda: SimpleNamespace(compute_capability=capability)):
        bounds = (threads, resident) if resident else threads
        return _declaring(cuda.compile_ptx(entry, signature, cc=capability, launch_bounds=bounds)[0], maps, cluster)


def _declaring(text: str, tensor_maps: Sequence[str], cluster: int) -> str:
    """Add to a kernel's heading what Numba-CUDA has no words for."""
    parameters = "".join(f",\n\t.param .align {TENSOR_MAP_ALIGNMENT} .b8 {x}[{TENSOR_MAP_BYTES}]" for x in tensor_maps)
    directives = f"\n.explicitcluster\n.reqnctapercluster {cluster}, 1, 1" * (cluster > 1)
    return re.sub(r"(\.entry [^)]*?)\s*\)", rf"\1{parameters}\n){directives}", text, count=1)


def _assemble(text: str, target: str) -> tuple[bytes, str]:
    """The cubin, and ptxas's report. nvJitLink would assemble it as a part to be linked, and ignore setmaxnreg."""
    with tempfile.TemporaryDirectory() as folder:
        source, cubin = Path(folder, "kernel.ptx"), Path(folder, "kernel.cubin")
        source.write_text(text)
        run = _ptxas(f"--gpu-name={target}", "--verbose", f"--output-file={cubin}", str(source))
        if run.returncode:
            raise RuntimeError(f"ptxas refused a kernel: {run.stderr}")
        return cubin.read_bytes(), run.stderr
