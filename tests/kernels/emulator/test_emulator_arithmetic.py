"""Instructions against exact arithmetic in Python, and NVVM's own output for libdevice against NumPy."""

import itertools
import math
import re
from fractions import Fraction
from types import SimpleNamespace

import numpy as np
import pytest

from minitensor_kernels.cuda.driver import Binary
from tests.kernels.emulator.rig import Rig, kernel

EDGES = [0, 1, 5, 31, 32, 33, 64, 0x80, 0x8F3A, 2**31 - 1, 2**31, 2**32 - 1, 2**63, 2**64 - 1, 0x9E3779B97F4A7C15]
FORMATS = {"f16": (5, 10), "bf16": (8, 7), "tf32": (8, 10), "f32": (8, 23), "f64": (11, 52)}


def evaluate(text, rows):
    """The bits of %y for each row of up to three 64-bit inputs %a, %b and %c."""
    rig, table = Rig(), np.array([[*row, 0, 0, 0][:4] for row in rows], np.uint64)
    x = rig.upload(table)
    body = f""".reg .b64 %a, %b, %c, %y; mad.wide.u32 %x, %i, 32, %x;
        ld.global.v2.u64 {{%a, %b}}, [%x]; ld.global.u64 %c, [%x+16]; {text}; st.global.u64 [%x], %y;"""
    rig.run(kernel(body), x, grid=len(table), block=1)
    return rig.download(x, table.shape, np.uint64)[:, 0].tolist()


def signed(x, bits=32):
    return (x + 2 ** (bits - 1)) % 2**bits - 2 ** (bits - 1)


def quotient(a, b):
    return math.trunc(Fraction(a, b))


def permuted(a, b, c):
    picked = [((b << 32 | a) >> 8 * (c >> 4 * i & 7) & 255, c >> 4 * i & 8) for i in range(4)]
    return sum((255 * (byte >> 7) if spread else byte) << 8 * i for i, (byte, spread) in enumerate(picked))


def inserted(a, b, c):
    field = 2**7 - 1 << (c & 255)
    return b & ~field | a << (c & 255) & field


@pytest.mark.parametrize(
    ("bits", "text", "expected"),
    [
        (32, "mul.hi.s32 %y, %a, %b", lambda a, b, c: signed(a) * signed(b) >> 32),
        (64, "mad.hi.u64 %y, %a, %b, %c", lambda a, b, c: (a * b >> 64) + c),
        (64, "mad.wide.s32 %y, %a, %b, %c", lambda a, b, c: signed(a) * signed(b) + c),
        (16, "mad.lo.s16 %y, %a, %b, %c", lambda a, b, c: a * b + c),
        (64, "or.b64 %b, %b, 1; div.s64 %y, %a, %b", lambda a, b, c: quotient(signed(a, 64), signed(b | 1, 64))),
        (32, "or.b32 %b, %b, 1; rem.s32 %y, %a, %b", lambda a, b, c: int(math.fmod(signed(a), signed(b | 1)))),
        (32, "or.b32 %b, %b, 1; div.u32 %y, %a, %b", lambda a, b, c: a // (b | 1)),
        (32, "shl.b32 %y, %a, %b", lambda a, b, c: a << min(b, 32)),
        (64, "shr.s64 %y, %a, %b", lambda a, b, c: signed(a, 64) >> b % 2**32),
        (16, "shr.u16 %y, %a, 17", lambda a, b, c: 0),
        (32, "shf.l.wrap.b32 %y, %a, %b, %c", lambda a, b, c: (b << 32 | a) << c % 32 >> 32),
        (32, "shf.r.clamp.b32 %y, %a, %b, %c", lambda a, b, c: (b << 32 | a) >> min(c, 32)),
        (32, "prmt.b32 %y, %a, %b, %c", permuted),
        (32, "bfe.u32 %y, %a, %b, %c", lambda a, b, c: (a >> b % 256) % 2 ** (c % 256)),
        (32, "bfe.s32 %y, %a, %b, %c", lambda a, b, c: c % 256 and signed(signed(a) >> b % 256, c % 256)),
        (64, "bfi.b64 %y, %a, %b, %c, 7", inserted),
        (32, "lop3.b32 %y, %a, %b, %c, 0xCA", lambda a, b, c: a & b | ~a & c),
        (64, "clz.b64 %y, %a", lambda a, b, c: 64 - a.bit_length()),
        (32, "bfind.u32 %y, %a", lambda a, b, c: a.bit_length() - 1),
        (64, "popc.b64 %y, %a", lambda a, b, c: a.bit_count()),
        (32, "brev.b32 %y, %a", lambda a, b, c: int(f"{a:032b}"[::-1], 2)),
        (32, "abs.s32 %a, %a; min.u32 %y, %a, %b", lambda a, b, c: min(abs(signed(a)), b)),
        (32, "cvt.s32.s8 %y, %a", lambda a, b, c: signed(a, 8)),
        (32, "cvt.sat.u8.s32 %y, %a", lambda a, b, c: min(max(signed(a), 0), 255)),
        (32, "mad.lo.cc.u32 %r0, %a, %b, %c; madc.hi.u32 %y, %a, %b, 0", lambda a, b, c: a * b + c >> 32),
        (
            64,
            "add.cc.u64 %d0, %a, %b; addc.cc.u64 %d0, %c, 0; addc.u64 %y, 0, 0",
            lambda a, b, c: (a + b >> 64) + c >> 64,
        ),
        (64, "sub.cc.u64 %d0, %a, %b; subc.u64 %y, %c, 0", lambda a, b, c: c - (a < b)),
        (32, "set.lt.u32.s32 %y, %a, %b", lambda a, b, c: -(signed(a) < signed(b))),
        (
            32,
            """mov.b32 %y, 0; { .reg .pred p; setp.ne.b32 p, %a, 0;
            { .reg .pred p; setp.lo.u32 p, %b, %c; @!p bra skip; mov.b32 %y, 2; skip: } @p add.u32 %y, %y, 1; }""",
            lambda a, b, c: (a != 0) + 2 * (b < c),
        ),
    ],
    ids=lambda value: value[:24] if isinstance(value, str) else "",
)
def test_integers(bits, text, expected):
    rows = list(itertools.product({edge % 2**bits for edge in EDGES}, repeat=3))
    assert [y % 2**bits for y in evaluate(text, rows)] == [expected(*row) % 2**bits for row in rows]


def decode(raw, name):
    """Infinity counts as the power of two that follows the largest number."""
    exponent_bits, fraction_bits = FORMATS[name]
    exponent, fraction = raw >> fraction_bits & 2**exponent_bits - 1, raw % 2**fraction_bits
    scale = Fraction(2) ** (max(exponent, 1) - 2 ** (exponent_bits - 1) + 1 - fraction_bits)
    return (-1) ** (raw >> exponent_bits + fraction_bits & 1) * (fraction + (exponent > 0) * 2**fraction_bits) * scale


def to_whole(x, mode):
    away = int(math.copysign(math.floor(abs(x) + Fraction(1, 2)), x)) if mode == "rna" else None
    return {"rn": round(x), "rz": math.trunc(x), "rm": math.floor(x), "rp": math.ceil(x), "rna": away}[mode]


def rounded(x, name, mode):
    exponent_bits, fraction_bits = FORMATS[name]
    top, exponent = 2 ** (exponent_bits - 1), abs(x.numerator).bit_length() - x.denominator.bit_length()
    unit = Fraction(2) ** (max(exponent - (abs(x) < Fraction(2) ** exponent), 2 - top) - fraction_bits)
    infinity, largest = 2**top, 2**top - 2 ** (top - 1 - fraction_bits)
    lowest, highest = largest if mode in ("rz", "rp") else infinity, largest if mode in ("rz", "rm") else infinity
    return max(-lowest, min(to_whole(x / unit, mode) * unit, highest))


def samples(name, count=300):
    """The bits of finite numbers, many of them with few digits so that there are ties."""
    rng, (exponent_bits, fraction_bits) = np.random.default_rng(0), FORMATS[name]
    bias = 2 ** (exponent_bits - 1) - 1
    for spread in rng.choice([4, 30, 160, 2000], count).tolist():
        exponent = int(np.clip(bias + rng.integers(-spread, spread), 0, 2 * bias))
        fraction = int(rng.integers(2**fraction_bits)) & -1 << int(rng.integers(fraction_bits))
        yield (int(rng.integers(2)) << exponent_bits | exponent) << fraction_bits | fraction


@pytest.mark.parametrize("mode", ["rn", "rz", "rm", "rp"])
def test_conversions_round_as_asked(mode):
    for source, result in [("f32", "f16"), ("f32", "bf16"), ("f64", "f32"), ("f64", "f16"), ("f64", "bf16")]:
        xs = list(samples(source))
        ys = evaluate(f"cvt.{mode}.{result}.{source} %y, %a", zip(xs))
        assert [decode(y, result) for y in ys] == [rounded(decode(x, source), result, mode) for x in xs]
    for source, result in [("s64", "f32"), ("u64", "f64"), ("s32", "f16"), ("s64", "bf16")]:
        bits, xs = int(source[1:]), [*EDGES, 2**24 + 1, 2**63 + 2**10, 2**63 + 2**10 + 1, *samples("f64")]
        ys = evaluate(f"cvt.{mode}.{result}.{source} %y, %a", zip(xs))
        wholes = [signed(x, bits) if source[0] == "s" else x for x in xs]
        assert [decode(y, result) for y in ys] == [rounded(Fraction(x), result, mode) for x in wholes]
    for source, result, low, high in [("f32", "s32", -(2**31), 2**31 - 1), ("f64", "u16", 0, 65535)]:
        xs = list(samples(source))
        ys = evaluate(f"cvt.{mode}i.{result}.{source} %y, %a", zip(xs))
        assert [*map(signed, ys)] == [min(max(to_whole(decode(x, source), mode), low), high) for x in xs]


def test_tf32_rounds_ties_away_from_zero():
    xs = list(samples("f32"))
    ys = evaluate("cvt.rna.tf32.f32 %y, %a", zip(xs))
    assert [decode(y, "f32") for y in ys] == [rounded(decode(x, "f32"), "tf32", "rna") for x in xs]


def test_every_half_widens_exactly():
    halves = np.arange(1 << 16, dtype=np.uint16)
    widened = np.array(evaluate("cvt.f32.f16 %y, %a", zip(halves)), np.uint32).view(np.float32)
    np.testing.assert_array_equal(widened, halves.view(np.float16).astype(np.float32))


@pytest.mark.parametrize("mode", ["rn", "rz", "rm", "rp"])
@pytest.mark.parametrize("name", ["f32", "f64"])
def test_arithmetic_rounds_as_asked(name, mode):
    xs = [x for x in samples(name) if decode(x, name)]
    rows = list(zip(xs, xs[1:], xs[2:], strict=False))
    for text, exact in {
        "add? %y, %a, %b": lambda a, b, c: a + b,
        "mul? %y, %a, %b": lambda a, b, c: a * b,
        "div? %y, %a, %b": lambda a, b, c: a / b,
        "fma? %y, %a, %b, %c": lambda a, b, c: a * b + c,
    }.items():
        ys = evaluate(text.replace("?", f".{mode}.{name}"), rows)
        expected = [rounded(exact(*(decode(x, name) for x in row)), name, mode) for row in rows]
        assert [decode(y, name) for y in ys] == expected


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("cvt.rzi.s32.f32 %y, 0fFFC00000", 0),
        ("cvt.rzi.s64.f32 %y, 0f7FC00000", 2**63),
        ("cvt.rn.f16.f32 %y, 0f7F800001", 0x7FFF),
        ("cvt.rz.bf16.f32 %y, 0fFF800000", 0xFF80),
        ("cvt.rn.f16.f32 %y, 0f80000000", 0x8000),
        ("cvt.rn.f16x2.f32 %y, 1.0, -2.0", 0x3C00C000),
        ("cvt.sat.f32.f32 %y, 0f7FC00000", 0),
        ("min.f32 %y, 0f7FC00000, 1.0", 0x3F800000),
        ("max.NaN.f32 %y, 0f7FC00000, 1.0", 0x7FFFFFFF),
        ("min.f32 %y, 0.0, -0.0", 0x80000000),
        ("add.ftz.f32 %y, 0f00000001, 0f00000001", 0),
        ("sqrt.rn.f32 %y, 2.0", 0x3FB504F3),
        ("sqrt.rp.f32 %y, 2.0", 0x3FB504F4),
        ("copysign.f32 %y, -1.0, 2.0", 0xC0000000),
        ("rcp.approx.ftz.f64 %y, 3.0", 0x3FD5555500000000),
        ("testp.finite.f32 %p0, 0f7F800000; selp.b32 %y, 1, 2, %p0", 2),
        ("testp.subnormal.f32 %p0, 0f80000001; selp.b32 %y, 1, 2, %p0", 1),
        ("setp.ltu.f32 %p0|%p1, 0f7FC00000, 1.0; selp.b32 %y, 1, 2, %p1", 2),
    ],
)
def test_special_values(text, expected):
    assert evaluate(text, [()]) == [expected]


@pytest.mark.parametrize(("dtype", "architecture"), [("float32", 75), ("float64", 90)])
def test_libdevice(dtype, architecture, monkeypatch):
    pytest.importorskip("numba_cuda")
    monkeypatch.setattr(np, "row_stack", np.vstack, raising=False)  # numba-cuda needs it, and NumPy 2.5 lacks it
    from numba import cuda, types

    names = ["sin", "cos", "tan", "pow", "fmod", "exp", "expm1", "log", "log1p", "tanh", "sqrt"]
    sin, cos, tan, power, fmod, exp, expm1, log, log1p, tanh, sqrt = (
        getattr(cuda.libdevice, name + "f" * (dtype == "float32")) for name in names
    )

    def apply(out, pairs):
        i = cuda.threadIdx.x
        x, y, at = pairs[2 * i], pairs[2 * i + 1], 11 * i
        out[at], out[at + 1], out[at + 2], out[at + 3], out[at + 4] = sin(x), cos(x), tan(x), power(x, y), fmod(x, y)
        out[at + 5], out[at + 6], out[at + 7], out[at + 8] = exp(x), expm1(x), log(x), log1p(x)
        out[at + 9], out[at + 10] = tanh(x), sqrt(x)

    capability, pointer = divmod(architecture, 10), types.CPointer(getattr(types, dtype))
    device = SimpleNamespace(compute_capability=capability)
    monkeypatch.setattr("numba.cuda.dispatcher.get_current_device", lambda: device)
    ptx, _ = cuda.compile_ptx(apply, types.void(pointer, pointer), cc=capability)
    values = [0, 1e-40, 1e-5, 0.3, -0.7, 1, -2, 3, 7.25, 40.5, -1e5, 123456789, 3e20, -1e38, np.inf, -np.inf, np.nan]
    pairs, rig = np.array(list(itertools.product(values, values)), dtype), Rig()
    out = rig.gpu.allocate(11 * pairs.nbytes // 2)
    rig.run(Binary(re.search(r"\.entry (\w+)", ptx)[1], ptx, b"", ""), out, rig.upload(pairs), block=len(pairs))
    (x, y), limits = pairs.astype(np.float64).T, np.finfo(dtype)
    for name, result in zip(names, rig.download(out, (len(pairs), 11), dtype).T, strict=True):
        with np.errstate(all="ignore"):
            function = getattr(np, name.replace("pow", "power"))
            expected = function(*(x, y)[: function.nin]).astype(dtype)
        np.testing.assert_allclose(result, expected, 4 * limits.eps, limits.smallest_subnormal, err_msg=name)
