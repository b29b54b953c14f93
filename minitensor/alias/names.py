"""Which of minitensor's modules answers for each of PyTorch's, and the versions that they claim."""

from __future__ import annotations

import functools
import importlib
import importlib.util
import operator
import re
from collections.abc import Callable
from types import ModuleType


def _release(version: object) -> tuple[int, ...]:
    """(2, 6) for "2.6.0+cpu", and for (2, 6, 0)."""
    text = ".".join(map(str, version)) if isinstance(version, tuple) else str(version)
    found = re.match(r"\d+(\.\d+)*", text)
    return tuple(map(int, re.sub(r"(\.0)+$", "", found[0]).split("."))) if found else ()


def _by_release(compare: Callable[[tuple[int, ...], tuple[int, ...]], bool]) -> Callable[[str, object], bool]:
    return lambda self, other: compare(_release(self), _release(other))


class TorchVersion(str):
    """A string that is ordered as a version, for programs that ask `torch.__version__ >= "2.6"`."""

    __slots__ = ()
    __lt__, __le__, __gt__, __ge__ = map(_by_release, (operator.lt, operator.le, operator.gt, operator.ge))


# The releases whose API is followed. The site's METADATA files say the same.
VERSIONS = {"torch": TorchVersion("2.13.0+minitensor"), "torchvision": TorchVersion("0.28.0+minitensor")}

# A module that is not here has the same place under its parent's home: `torch.nn.init` is `minitensor.nn.init`.
HOMES = {
    "torch": "minitensor",
    "torch.autograd.profiler": "minitensor.profiler",
    "torch.cuda.amp.autocast_mode": "minitensor.cuda.amp",
    "torch.cuda.amp.grad_scaler": "minitensor.cuda.amp",
    "torch.distributed.distributed_c10d": "minitensor.distributed",
    "torch.distributed.run": "minitensor.distributed.launch",
    "torch.multiprocessing.spawn": "minitensor.distributed.spawning",
    "torch.utils.data._utils": "minitensor.utils.data",
    "torch.version": "minitensor.alias.version",
    "torchvision": "minitensor.vision",
}

# The files of PyTorch's packages. minitensor cuts its own differently, so the package answers for what a file lacks.
_FILES = {
    "autograd": "anomaly_mode function grad_mode gradcheck",
    "cuda": "graphs memory random streams",
    "distributions": "bernoulli beta binomial categorical cauchy chi2 dirichlet distribution exponential gamma "
    "geometric gumbel half_cauchy half_normal independent kl laplace log_normal mixture_same_family multinomial "
    "multivariate_normal negative_binomial normal one_hot_categorical poisson relaxed_bernoulli relaxed_categorical "
    "studentT transformed_distribution transforms uniform wishart",
    "nn.modules": "activation batchnorm channelshuffle container conv distance dropout flatten fold instancenorm "
    "linear loss normalization padding pixelshuffle pooling rnn sparse transformer upsampling",
    "nn.parallel": "data_parallel distributed",
    "nn.utils": "clip_grad convert_parameters spectral_norm weight_norm",
    "optim": "adadelta adagrad adam adamax adamw nadam optimizer radam rmsprop sgd",
    "utils.data": "dataloader dataset distributed sampler",
}
FILES = frozenset(f"torch.{package}.{file}" for package, files in _FILES.items() for file in files.split())

_INTERNALS = "get_autocast_cpu_dtype get_autocast_gpu_dtype is_autocast_cpu_enabled"
_INTERNALS += " dropout dropout_ embedding fill is_storage typename"
# The in-place methods that are functions too, and the initialisers that had no underscore at first.
_IN_PLACE = (
    "abs acos acosh addmv asin asinh atan atanh ceil clamp clamp_max clamp_min clip cos cosh detach erf erfc exp exp2 "
    "expm1 fill floor frac log log10 log1p log2 logit nan_to_num neg reciprocal round rsqrt sigmoid sin sinh sqrt "
    "square tan tanh trunc xlogy zero"
)
_INITIALISERS = "constant dirac eye kaiming_normal kaiming_uniform normal orthogonal sparse uniform xavier_normal"
_INITIALISERS += " xavier_uniform"

# Members that minitensor has under another name.
MOVED = {
    "torch": {
        "Event": "minitensor.cuda:Event",
        "Stream": "minitensor.cuda:Stream",
        "ops": "minitensor.library:ops",
        "save": "minitensor.serialization:save_for_pytorch",
        **{name: f"minitensor.alias.internals:{name}" for name in _INTERNALS.split()},
        **{f"{name}_": f"minitensor:Tensor.{name}_" for name in _IN_PLACE.split()},
    },
    "torch._C": {"_get_accelerator": "minitensor.alias.internals:_get_accelerator"},
    "torch._C._nn": {"_parse_to": "minitensor.alias.internals:_parse_to"},
    "torch.nn.init": {name: f"minitensor.nn.init:{name}_" for name in _INITIALISERS.split()},
    "torch.nn.utils": {"clip_grad_norm": "minitensor.nn.utils:clip_grad_norm_"},
    "torch.nn.utils.spectral_norm": {"SpectralNorm": "minitensor.nn.utils.weight_hooks:SpectralNorm"},
    "torch.nn.utils.weight_norm": {"WeightNorm": "minitensor.nn.utils.weight_hooks:WeightNorm"},
    "torch.cpu.amp": {"autocast": "minitensor.alias.internals:cpu_autocast"},
    "torch.nn.modules.instancenorm": {"_InstanceNorm": "minitensor.nn.modules.batchnorm:_InstanceNorm"},
    "torch.serialization": {"save": "minitensor.serialization:save_for_pytorch"},
    "torch.storage": {"TypedStorage": "minitensor.ops.tensor.tensor_types:TypedStorage"},
    "torch.utils.model_zoo": {"load_url": "minitensor.hub:load_state_dict_from_url"},
}

# minitensor's own workings. PyTorch has no such packages, or means something else by them.
_PRIVATE = "__main__ alias base core graph memory methods module old_pickles ops vision vm"
PRIVATE = frozenset(f"torch.{name}" for name in _PRIVATE.split())


@functools.cache
def home_of(name: str) -> ModuleType | None:
    """The module of minitensor that has this name under the alias, if there is one. This imports it."""
    if name in HOMES:
        return importlib.import_module(HOMES[name])
    parent, _, child = name.rpartition(".")
    if not parent or name in PRIVATE or (above := home_of(parent)) is None:
        return None
    if hasattr(above, "__path__") and importlib.util.find_spec(f"{above.__name__}.{child}"):
        return importlib.import_module(f"{above.__name__}.{child}")
    if name in FILES:
        return above
    member = vars(above).get(child)
    return member if isinstance(member, ModuleType) and child in getattr(above, "__all__", ()) else None
