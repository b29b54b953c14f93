"""A PTX kernel as machine code for the host, cached on disk."""

import ctypes
import functools
import json
import threading
from array import array
from typing import NamedTuple

import llvmlite
import llvmlite.binding as llvm

from minitensor_kernels import cache
from minitensor_kernels.cache import Kernel
from minitensor_kernels.cpu import compiler, target
from minitensor_kernels.cuda.emulator import abi
from minitensor_kernels.cuda.emulator.translation import Description, translate

_lock = threading.RLock()


class Program(NamedTuple):
    description: Description
    step: int
    constants: ctypes.Array[ctypes.c_char]
    parameters: "array[int]"  # the description's, for native code


@functools.cache
def runtime_functions() -> dict[str, int]:
    """The address of each of `abi.EXPORTS`."""
    table = ctypes.CFUNCTYPE(ctypes.c_void_p)(compiler.address_of(Kernel("cuda.emulator.runtime", "build")))()
    return dict(zip(abi.EXPORTS, (ctypes.c_int64 * len(abi.EXPORTS)).from_address(table), strict=True))


def _target_machine() -> llvm.TargetMachine:
    """Without optimisation: most kernels are run on tiny tensors, where compiling is what takes the time."""
    host = target.host()
    return llvm.Target.from_triple(host.triple).create_target_machine(host.cpu, host.features, opt=0, jit=True)


@functools.cache
def _engine() -> llvm.ExecutionEngine:
    for name, address in runtime_functions().items():
        llvm.add_symbol(f"minitensor_emulator_{name}", address)
    return llvm.create_mcjit_compiler(llvm.parse_assembly(""), _target_machine())


def _compile(ptx: str, name: str, symbol: str) -> bytes:
    """A line of JSON, and then an object file."""
    description, source = translate(ptx, name, symbol)
    module, machine = llvm.parse_assembly(source), _target_machine()
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    module.verify()
    return json.dumps(description).encode() + b"\n" + bytes(machine.emit_object(module))


def load(ptx: str, name: str) -> Program:
    with _lock:  # around the cache too, as the engine takes each symbol once
        return _load(ptx, name)


@functools.cache
def _load(ptx: str, name: str) -> Program:
    kernel, engine = Kernel("cuda.emulator.program", "load", (ptx, name)), _engine()
    symbol = cache.entry_name(kernel, kernel.family, repr((target.host(), llvmlite.__version__)))
    header, _, code = cache.fetch(symbol, lambda: _compile(ptx, name, symbol)).partition(b"\n")
    engine.add_object_file(llvm.ObjectFileRef.from_data(code))
    engine.finalize_object()
    description = Description(*json.loads(header))
    constants = ctypes.create_string_buffer(bytes.fromhex(description.constants))
    return Program(description, engine.get_function_address(symbol), constants, array("q", description.parameters))
