"""Writes `api.md` beside this file: a line for each public name, from its signature and its docstring."""

import enum
import inspect
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import minitensor
import minitensor.serialization
import minitensor.vision

PAGE = Path(__file__).with_name("api.md")
ROOTS = minitensor, minitensor.serialization, minitensor.vision
WITH_MEMBERS = {
    "minitensor.Tensor": minitensor.Tensor,
    "minitensor.nn.Module": minitensor.nn.Module,
    "minitensor.nn.Graph": minitensor.nn.Graph,
    "minitensor.optim.Optimizer": minitensor.optim.Optimizer,
}
# A section only names what it shares with this other one.
REPEATS = {
    "minitensor.Tensor": "minitensor",
    "minitensor.distributions.transforms": "minitensor.distributions",
    "minitensor.vision.transforms.v2": "minitensor.vision.transforms",
    "minitensor.vision.transforms.v2.functional": "minitensor.vision.transforms.functional",
}
HEAD = "# API reference\n\n`make docs` writes this page from the docstrings. `help(name)` shows one in full.\n"
# What cannot have a docstring of its own.
CASTS = {"bool": "bool", "byte": "uint8", "char": "int8", "short": "int16", "int": "int32", "long": "int64"}
CASTS |= {"half": "float16", "bfloat16": "bfloat16", "float": "float32", "double": "float64"}
CASTS |= {"chalf": "complex32", "cfloat": "complex64", "cdouble": "complex128"}
DTYPE_KINDS = {  # by how the name starts
    "bool": "truth values",
    "int": "signed integers",
    "uint": "unsigned integers",
    "float4": "pairs of floats",
    "float": "floats",
    "bfloat": "floats with float32's range",
    "complex": "complex numbers",
}
ABSENT_LAYOUTS = "jagged", "sparse_bsc", "sparse_bsr", "sparse_coo", "sparse_csc", "sparse_csr"
CONSTRAINTS = {
    "boolean": "0 and 1",
    "lower_cholesky": "The lower triangular matrices with a positive diagonal",
    "lower_triangular": "The matrices with zeros above the diagonal",
    "nonnegative": "The numbers from 0 upwards",
    "nonnegative_integer": "The whole numbers from 0 upwards",
    "one_hot": "The vectors of zeros with a single 1",
    "positive": "The numbers above 0",
    "positive_definite": "The symmetric matrices whose eigenvalues are all positive",
    "positive_integer": "The whole numbers from 1 upwards",
    "positive_semidefinite": "The symmetric matrices with no negative eigenvalue",
    "real": "Every number but NaN",
    "real_vector": "The vectors with no NaN",
    "simplex": "The vectors of probabilities that add up to 1",
    "symmetric": "The matrices that equal their transposes",
    "unit_interval": "The numbers from 0 to 1",
}
SUMMARIES = {
    **{f"minitensor.distributions.constraints.{name}": f"{text}." for name, text in CONSTRAINTS.items()},
    "minitensor.distributions.identity_transform": "The transform that changes nothing.",
    "minitensor.distributions.transforms.identity_transform": "The transform that changes nothing.",
    "minitensor.library.ops": "The ops that `custom_op` has defined, as `ops.namespace.name`.",
    "minitensor.backends.cuda.matmul": "Holds `allow_tf32`, the switch for matrix products.",
    "minitensor.backends.cudnn.allow_tf32": "Whether float32 convolutions on a GPU may round their inputs to TF32.",
    "minitensor.backends.cudnn.benchmark": "Changes nothing: kernels are chosen by size, never by timing.",
    "minitensor.backends.cudnn.deterministic": "Changes nothing: every kernel repeats its bits.",
    "minitensor.backends.cudnn.enabled": "Changes nothing: cuDNN is never used.",
    "minitensor.channels_last": "A `memory_format` that is accepted for 4-d tensors, and changes no stride.",
    "minitensor.channels_last_3d": "The same for 5-d tensors.",
    "minitensor.legacy_contiguous_format": "An older `memory_format` that asks for row-major strides.",
    "minitensor.strided": "The `layout` of every tensor.",
    **{f"minitensor.{name}": "A `layout` that no tensor has, to compare with." for name in ABSENT_LAYOUTS},
    **{f"minitensor.{name}": f"`math.{name}`." for name in ("e", "inf", "nan", "pi")},
    "minitensor.newaxis": "None, which as an index adds a dimension.",
    "minitensor.contiguous_format": "The `memory_format` that asks for row-major strides.",
    "minitensor.default_generator": "The `Generator` that random ops draw from on every device, unless given another.",
    "minitensor.preserve_format": "The `memory_format` that asks for no change of order.",
    **{f"minitensor.Tensor.{name}": f"Short for `to(minitensor.{dtype})`." for name, dtype in CASTS.items()},
}


class _Spelled(str):
    """A default whose `repr` would hold an address."""

    __repr__ = str.__str__


def summary(value: Any) -> str:
    """The first paragraph of a docstring that is the value's own."""
    is_documented = inspect.isroutine(value) or isinstance(value, type | property | ModuleType)
    text = value.__doc__ if is_documented else None
    if isinstance(value, type) and (text or "").startswith(f"{value.__name__}("):  # as a dataclass makes one up
        return ""
    return " ".join(inspect.cleandoc(text or "").split("\n\n")[0].split())


def member_summary(title: str, name: str, members: dict[str, Any]) -> str:
    """An alias points to the name that it stands for, and an in-place form with no docstring to the plain one."""
    value = members[name]
    is_dtype = isinstance(value, minitensor.dtype)
    original = value.name if is_dtype else getattr(value, "__name__", name)
    if original != name and members.get(original) is value:
        return f"Another name for `{original}`."
    if is_dtype:
        kind = next(kind for start, kind in DTYPE_KINDS.items() if name.startswith(start))
        return f"The dtype of {kind}, in {8 * value.itemsize} bits."
    if text := summary(value) or SUMMARIES.get(f"{title}.{name}"):
        return text
    return f"`{name[:-1]}`, written into its first argument." if name.endswith("_") and name[:-1] in members else ""


def parameters(value: Any) -> str:
    if isinstance(value, type) and not issubclass(value, enum.Enum):
        value = value.__init__ if inspect.isfunction(value.__init__) else value.__new__
    if not inspect.isfunction(inspect.unwrap(getattr(value, "__func__", value))):
        return ""
    shown, is_in_place = [], getattr(value, "__name__", "").endswith("_")  # those share their maker with the plain form
    for parameter in inspect.signature(value).parameters.values():
        default = parameter.default
        if " at 0x" in repr(default):
            default = _Spelled(getattr(default, "__name__", "..."))
        if parameter.name not in ("self", "cls", *["out"] * is_in_place):
            shown.append(parameter.replace(annotation=parameter.empty, default=default))
    return str(inspect.Signature(shown))


class Section(NamedTuple):
    about: str
    lines: dict[str, str]  # by name


def section(title: str, about: Any, members: dict[str, Any]) -> Section:
    lines = {
        name: f"- `{name}{parameters(members[name])}`: {member_summary(title, name, members)}".removesuffix(": ")
        for name in sorted(members, key=lambda name: (name.lower(), name))
    }
    return Section(summary(about), lines)


def sections(path: str, module: ModuleType) -> Iterator[tuple[str, Section]]:
    public = {name: getattr(module, name) for name in getattr(module, "__all__", ())}
    children = {name: value for name, value in public.items() if isinstance(value, ModuleType)}
    yield path, section(path, module, {name: public[name] for name in public.keys() - children.keys()})
    for name, child in children.items():
        yield from sections(f"{path}.{name}", child)


def written(path: str, found: dict[str, Section]) -> str:
    about, lines = found[path]
    elsewhere = found[REPEATS[path]].lines if path in REPEATS else {}
    shared = ", ".join(f"`{name}`" for name, line in lines.items() if line == elsewhere.get(name))
    own = "\n".join(line for name, line in lines.items() if line != elsewhere.get(name))
    return (
        "\n\n".join(filter(None, [f"## {path}", about, shared and f"As in `{REPEATS[path]}`: {shared}.", own])) + "\n"
    )


def page() -> str:
    found = dict(pair for root in ROOTS for pair in sections(root.__name__, root))
    for path, kind in WITH_MEMBERS.items():
        found[path] = section(path, kind, {name: getattr(kind, name) for name in dir(kind) if name[0] != "_"})
    return "\n".join([HEAD, *(written(path, found) for path in sorted(found))])


if __name__ == "__main__":
    PAGE.write_text(page())
