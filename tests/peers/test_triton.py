"""The emulator runs what Triton compiles for Hopper, which is right on real GPUs.

So its reading of descriptors, swizzles, fragments and ordering rules is not only that of our own kernels. Small whole
numbers make every sum exact, in any order.
"""

import itertools
import re

import numpy as np
import pytest

from minitensor_kernels.cuda.driver import Binary, CudaError, TensorMap
from tests.kernels.emulator.rig import Rig

triton = pytest.importorskip("triton")

from triton.backends.compiler import GPUTarget  # noqa: E402
from triton.compiler import ASTSource  # noqa: E402
from triton.experimental.gluon import language as gl  # noqa: E402
from triton.experimental.gluon._runtime import GluonASTSource  # noqa: E402

from tests.peers import triton_kernels  # noqa: E402

DEPTH = 256
LAYOUTS = list(itertools.product((False, True), repeat=2))


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def numbers(*shapes):
    random = np.random.default_rng(0)
    return [random.integers(-2, 3, shape) for shape in shapes]


def encoded(x, kind):
    x = np.ascontiguousarray(x, np.float32)
    return (x.view(np.uint32) >> 16).astype(np.uint16) if kind == "bf16" else x.astype(f"float{kind[2:]}")


def run(function, types, constants, arrays, edit=str, reverse=False, **options):
    """The last array, after one program has run on them all. A type says whether one goes by a pointer or a map."""
    signature = dict(zip(function.arg_names, types + ["constexpr"] * len(constants), strict=True))
    aligned = {(place,): [["tt.divisibility", 16]] for place, kind in enumerate(types) if kind[0] == "*"}
    source = (GluonASTSource if function.is_gluon() else ASTSource)(function, signature, constants, aligned)
    kernel, rig = triton.compile(source, GPUTarget("cuda", 90, 32), options), Rig(reverse=reverse)
    assert "wgmma.mma_async" in kernel.asm["ptx"]
    facts, arguments = kernel.metadata, []
    addresses = [*map(rig.upload, arrays)]
    for x, address, of_map in itertools.zip_longest(arrays, addresses, facts.tensordesc_meta or ()):
        if of_map:
            assert of_map["swizzle"] == 3  # by 128 bytes
            layout = TensorMap(x.itemsize, x.shape[::-1], x.strides[:1], tuple(of_map["block_size"][::-1]))
            arguments += [rig.gpu.encode_tensor_map(layout, address), *x.shape, x.shape[1], 1]
        else:
            arguments.append(address)
    binary, scratch = Binary(facts.name, edit(kernel.asm["ptx"]), b"", ""), (0, 0)
    rig.run(binary, *arguments, *scratch, grid=facts.num_ctas, block=32 * facts.num_warps, shared=facts.shared)
    return rig.download(addresses[-1], arrays[-1].shape, arrays[-1].dtype)


def by_pointers(tile=(64, 64), transposed=(False, False), kind="fp16", step=64, **options):
    a, b = numbers((tile[0], DEPTH), (DEPTH, tile[1]))
    sides = [encoded(x.T if flag else x, kind) for x, flag in zip((a, b), transposed, strict=True)]
    constants = {"M": tile[0], "N": tile[1], "K": DEPTH, "STEP": step, "TA": transposed[0], "TB": transposed[1]}
    types, arrays = [f"*{kind}", f"*{kind}", "*fp32"], [*sides, np.zeros(tile, np.float32)]
    options = {"num_warps": tile[0] // 16, "num_stages": 1} | options
    return run(triton_kernels.by_pointers, types, constants, arrays, **options), a @ b


def by_tensor_maps(shape=(128, 128, 320), result="fp16", **options):
    """The tile is 128 x 128, so any other shape is filled up with zeros and cut off again."""
    (rows, columns, depth), options = shape, {"num_warps": 8, "num_stages": 3} | options
    a, b = numbers((rows, depth), (depth, columns))
    types = ["tensordesc<fp16[128,64]>", "tensordesc<fp16[64,128]>", f"tensordesc<{result}[128,128]>"]
    arrays = [encoded(a, "fp16"), encoded(b, "fp16"), encoded(np.zeros((rows, columns)), result)]
    return run(triton_kernels.by_tensor_maps, types, {"M": 128, "N": 128, "K": depth}, arrays, **options), a @ b


def attend(kind="fp16", **options):
    q, k, v = numbers((128, 64), (DEPTH, 64), (DEPTH, 64))
    types = [*(f"tensordesc<{kind}[{rows},64]>" for rows in (128, 64, 64)), "tensordesc<fp32[128,64]>"]
    arrays = [*(encoded(x, kind) for x in (q, k, v)), np.zeros((128, 64), np.float32)]
    out = run(triton_kernels.attend, types, {"M": 128, "KEYS": DEPTH}, arrays, num_warps=8, num_stages=2, **options)
    return out, np.maximum(q @ k.T, 0) @ v


def by_roles(edit=str, **options):
    """All threads store the same roles for the other warps, which the emulator calls a race. So here only one does."""
    guard = r"{ .reg .pred p; setp.eq.u32 p, %tid.x, 0; @p \g<0> }"
    options["edit"] = lambda ptx: edit(re.sub(r"st\.shared\.b32\s+\[global_smem\+\d+\], \d+;", guard, ptx))
    a, b = numbers((64, 320), (320, 64))
    types = [f"tensordesc<fp{bits}[64, 64],{gl.NVMMASharedLayout(128, bits, 2)!r}>" for bits in (16, 16, 32)]
    arrays = [encoded(a, "fp16"), encoded(b, "fp16"), np.zeros((64, 64), np.float32)]
    return run(triton_kernels.by_roles, types, {"STEPS": 5}, arrays, num_warps=4, maxnreg=128, **options), a @ b


@pytest.mark.parametrize("transposed", LAYOUTS, ids=str)
@pytest.mark.parametrize("tile", [(64, 64), slow((128, 128)), slow((128, 256))], ids=str)
def test_layouts(tile, transposed):
    np.testing.assert_array_equal(*by_pointers(tile, transposed))


@pytest.mark.slow
@pytest.mark.parametrize("transposed", LAYOUTS, ids=str)
@pytest.mark.parametrize("side", [16, 32])
def test_narrower_swizzles(side, transposed):
    np.testing.assert_array_equal(*by_pointers((64, side), transposed, step=side))


@pytest.mark.parametrize(
    ("program", "options"),
    [
        (by_pointers, {"kind": "bf16", "num_stages": 3}),
        (by_tensor_maps, {"shape": (100, 72, 328)}),
        slow(by_tensor_maps, {"result": "fp32"}),
        slow(by_tensor_maps, {"num_ctas": 2, "num_warps": 4}),
        (attend, {}),
        slow(attend, {"kind": "bf16"}),
        (by_roles, {}),
    ],
    ids=lambda x: getattr(x, "__name__", str(x)),
)
@pytest.mark.parametrize("reverse", [False, True])
def test_pipelines(program, options, reverse):
    np.testing.assert_array_equal(*program(reverse=reverse, **options))


@pytest.mark.parametrize(
    ("program", "old", "new", "fault"),
    [
        (by_pointers, r"wgmma\.fence[^;]*;", "", "missing wgmma.fence"),
        (by_pointers, r"wgmma\.commit_group[^;]*;", "", "may still be reading"),
        (by_pointers, r"fence\.proxy\.async[^;]*;", "", "missing fence.proxy.async"),
        (attend, r"wgmma\.wait_group[^;]*;", "", "register that wgmma still holds"),
        (attend, r"wgmma\.commit_group[^;]*;", "", "register that wgmma still holds"),
        slow(by_tensor_maps, r"(wgmma\.wait_group\S*) 1;", r"\1 2;", "may still be reading"),
        slow(by_tensor_maps, r"cp\.async\.bulk\.wait_group[^;]*;", "", "still in use"),
        (by_roles, r"mbarrier\.try_wait\S* (\w+),[^;]*;", r"mov.pred \1, 1;", "uninitialised|mbarrier's phase"),
        (by_roles, r"\], 16384;", "], 8192;", "more arrivals or bytes"),
        (by_roles, r"\], 16384;", "], 16400;", "deadlock"),
        (by_roles, r"(setmaxnreg\.dec\S*)\s+24;", r"\1 32;", "deadlock.*setmaxnreg"),
    ],
    ids=lambda x: getattr(x, "__name__", None),
)
def test_planted_fault(program, old, new, fault):
    with pytest.raises(CudaError, match=fault):
        program(edit=lambda ptx: re.sub(old, new, ptx))
