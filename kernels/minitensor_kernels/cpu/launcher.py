"""Runs a list of kernels in one native call.

A launch is a built-in Python function, made at run time, whose `self` is the program as bytes. That costs a tenth of
a ctypes call, and it lets short programs keep the GIL. A program is int64 words:

    pool, operand count, most arguments in a stage, whether to release the GIL, stage count, `_addressing`
    for each stage:  kernel address, parts, argument count
        for each argument:  a constant, and two places in the table of operands to add to it

The table holds zero, the address of the fault record, and then the caller's operands.
"""

import array
import ctypes
import functools
from collections.abc import Sequence

from llvmlite import ir

from minitensor_kernels import emit
from minitensor_kernels.cache import Kernel
from minitensor_kernels.cpu import compiler, threads
from minitensor_kernels.cpu.cpython import built_in, exported, slot_offsets, type_of
from minitensor_kernels.cpu.stage import Stage
from minitensor_kernels.emit import Code, Value
from minitensor_kernels.expression import Late
from minitensor_kernels.plan import FAULT, WORKSPACE, Launch

FIRST_OPERAND = 2
_HEADER_WORDS = 6
_MOST_ON_STACK = 1 << 12  # arguments. Those of a stage that holds other stages grow with its operands
_ENTRY = Kernel("cpu.launcher", "build_entry")


def _operand_word(code: Code, item: Value, addressing: Value) -> Value:
    """A float's bits, an integer, zero for None, or the object's address. Leaves an exception set on failure."""
    kind, word = type_of(item), code.variable(0)
    is_float = kind == exported(code, "PyFloat_Type")
    is_integer = (kind == exported(code, "PyLong_Type")) | (kind == exported(code, "PyBool_Type"))
    with code.when(is_float):
        word.value = code.call("PyFloat_AsDouble", item, result="float64").bits("int64")
    with code.when(is_integer):
        word.value = code.call("PyLong_AsLong", item)
    with code.when(~is_float & ~is_integer & (item != exported(code, "_Py_NoneStruct"))):
        name, usual, offset = code.words(addressing, 3)
        with code.either(kind == usual) as (in_its_slot, by_name):
            with in_its_slot:
                word.value = code.call("PyLong_AsLong", code.load(item + offset))
            with by_name:
                address = code.call("PyObject_GetAttr", item, name)
                _fail_if(code, address == 0)
                word.value = code.call("PyLong_AsLong", address)
                code.call("Py_DecRef", address, result=None)
    with code.when(word.value == -1):
        _fail_if(code, code.call("PyErr_Occurred") != 0)
    return word.value


def _fail_if(code: Code, condition: Value) -> None:
    with code.when(condition):
        code.builder.ret(code.value(0).ir)


def build_entry() -> ir.Module:
    module, word = ir.Module(), emit.ir_type("int64")
    function = ir.Function(module, ir.FunctionType(word, [word, word]), compiler.ENTRY)
    code = Code(ir.IRBuilder(function.append_basic_block()))
    program, operands = (Value(code, argument, "int64") for argument in function.args)

    cursor = code.variable(code.call("PyBytes_AsString", program))
    pool, operand_count, most_arguments, releases_gil, stage_count, addressing = code.words(cursor.value, _HEADER_WORDS)
    cursor.value += _HEADER_WORDS * 8
    fault, table = code.stack(2), code.stack(operand_count + FIRST_OPERAND)
    args = code.variable(code.stack(emit.least(most_arguments, _MOST_ON_STACK)))
    code.store(fault, 0)
    code.store(table, 0)
    code.store(table + 8, fault)
    with code.loop(0, operand_count) as index:
        item = code.call("PyList_GetItem", operands, index)
        _fail_if(code, item == 0)
        code.store(table + (index + FIRST_OPERAND) * 8, _operand_word(code, item, addressing))
    with code.when(is_on_heap := most_arguments > _MOST_ON_STACK):
        args.value = code.call("PyMem_RawMalloc", most_arguments * 8)
        with code.when(args.value == 0):
            code.builder.ret(code.call("PyErr_NoMemory").ir)

    thread_state, stage = code.variable(0), code.variable(0)
    with code.when(releases_gil != 0):
        thread_state.value = code.call("PyEval_SaveThread")
    with code.as_long_as(lambda: (stage.value < stage_count) & (code.load(fault) == 0)):
        kernel, parts, argument_count = code.words(cursor.value, 3)
        with code.loop(0, argument_count) as index:
            constant, first, second = code.words(cursor.value + (index + 1) * 24, 3)
            argument = constant + code.load(table + first * 8) + code.load(table + second * 8)
            code.store(args.value + index * 8, argument)
        threads.emit_parallel_call(code, pool, kernel, args.value, parts)
        cursor.value += (argument_count + 1) * 24
        stage.value += 1
    with code.when(releases_gil != 0):
        code.call("PyEval_RestoreThread", thread_state.value, result=None)
    with code.when(is_on_heap):
        code.call("PyMem_RawFree", args.value, result=None)

    with code.when(code.load(fault) != 0):
        code.builder.ret(code.call("PyLong_FromLongLong", code.load(fault + 8)).ir)
    none = exported(code, "_Py_NoneStruct")
    code.call("Py_IncRef", none, result=None)
    code.builder.ret(none.ir)
    return module


# The name of an operand's address, the class that most operands have, and the offset of that slot in it.
_ATTRIBUTE = "address"
_addressing = (ctypes.c_int64 * 3)(id(_ATTRIBUTE))
ctypes.pythonapi.Py_IncRef(ctypes.py_object((_ATTRIBUTE, _addressing)))  # launches point at them until the very end


def expect_operands_of(kind: type) -> None:
    """Have launches read the `address` slot of this class directly. It must always be set."""
    _addressing[1:] = [id(kind), slot_offsets(kind)[_ATTRIBUTE]]


def make_launch(stages: Sequence[Stage], operand_count: int, releases_gil: bool) -> Launch:
    return assemble([encode(stage, operand_count) for stage in stages], operand_count, releases_gil)


def encode(stage: Stage, operand_count: int) -> list[int]:
    words = [compiler.address_of(stage.kernel), stage.parts, len(stage.arguments)]
    for argument in stage.arguments:
        if type(argument) is int:
            words += argument, 0, 0
        elif type(argument) is Late:
            words.append(argument.constant)
            words += _places(argument.operands, operand_count)
        else:
            words += compiler.address_of(argument) if isinstance(argument, Kernel) else argument, 0, 0
    return words


@functools.lru_cache(maxsize=1024)
def _places(operands: tuple[int, ...], operand_count: int) -> tuple[int, ...]:
    special = {FAULT: 1, WORKSPACE: FIRST_OPERAND + operand_count - 1}
    return (*(special.get(operand, FIRST_OPERAND + operand) for operand in operands), 0, 0)[:2]


def assemble(stages: Sequence[Sequence[int]], operand_count: int, releases_gil: bool) -> Launch:
    most_arguments = max([words[2] for words in stages], default=0)
    addressing = ctypes.addressof(_addressing)
    program = [threads.pool().address, operand_count, most_arguments, releases_gil, len(stages), addressing]
    for words in stages:
        program += words
    return built_in("launch", _ENTRY, array.array("q", program).tobytes())


def disassemble(launch: Launch) -> list[list[int]]:
    words, stages, at = array.array("q", launch.__self__).tolist(), [], _HEADER_WORDS  # type: ignore[attr-defined]
    while at < len(words):
        stages.append(words[at : (at := at + 3 + 3 * words[at + 2])])
    return stages
