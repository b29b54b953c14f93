"""Names of PyTorch's that libraries import or ask about, for features that minitensor does not have.

A question gets a no, a hint does nothing, and whatever would compute raises by name. Any name that is not listed is
absent, as libraries probe with `hasattr`. A name that minitensor has for real is never looked up here.
"""

from __future__ import annotations

import contextlib
import datetime
import types
import typing
from collections import defaultdict
from typing import Any, NoReturn

from minitensor import compiler
from minitensor.alias.names import TorchVersion
from minitensor.base import devices
from minitensor.graph.compiled import manner

# The names of each module, which has `torch.` left off. Those of torchvision are in full.
_FALSE = {
    "": "set_flush_denormal",  # which answers whether it can
    "backends.mkl": "is_available",
    "backends.mkldnn": "is_available",
    "backends.mps": "is_macos_or_newer",
    "distributed": "is_gloo_available is_mpi_available is_nccl_available is_torchelastic_launched is_ucc_available "
    "is_xccl_available",
    "distributed.distributed_c10d": "is_xccl_available",
    "jit": "is_scripting is_tracing",
    "mps": "is_available",
    "onnx": "is_in_onnx_export",
    "profiler": "kineto_available",
    "utils._python_dispatch": "is_traceable_wrapper_subclass",
    "xpu": "is_available is_current_stream_capturing",
}
_DECORATORS = {
    "_dynamo": "allow_in_graph assume_constant_result",
    "fx": "wrap",
    "jit": "export ignore interface script script_if_tracing unused",
}
_HINTS = {
    "": "set_num_interop_threads set_warn_always",
    "_C": "_log_api_usage_once",
    "_dynamo": "graph_break mark_dynamic mark_static mark_static_address",
    "backends.cuda": "enable_cudnn_sdp enable_flash_sdp enable_math_sdp enable_mem_efficient_sdp",
    "cuda": "ipc_collect",
    "cuda.nvtx": "mark range_pop range_push",
    "multiprocessing": "set_sharing_strategy",
    "utils.checkpoint": "set_device_states",
    "utils.data.graph_settings": "apply_shuffle_settings",  # of data pipes, and there are none
}
_FSDP = "BackwardPrefetch CPUOffload FullyShardedDataParallel MixedPrecision ShardingStrategy StateDictType"
_UNBUILT = {
    "": "PyTorchFileReader ScriptModule SymBool SymFloat SymInt compiled_with_cxx11_abi sparse_coo_tensor",
    "_C": "Graph Value _TensorMeta",
    "_higher_order_ops.associative_scan": "associative_scan",
    "_subclasses": "FakeTensor",
    "_subclasses.fake_tensor": "FakeTensor",
    "autograd.profiler": "EventList emit_nvtx",
    "cuda": "CUDAGraph StreamContext graph",
    "distributed": "DeviceMesh all_to_all_single get_process_group_ranks init_device_mesh",
    "distributed._composable.fsdp": "fully_shard",
    "distributed._functional_collectives": "all_to_all_single_autograd wait_tensor",
    "distributed.algorithms.join": "Join",
    "distributed.device_mesh": "DeviceMesh init_device_mesh",
    "distributed.fsdp": f"{_FSDP} CPUOffloadPolicy FSDPModule MixedPrecisionPolicy OffloadPolicy fully_shard",
    "distributed.fsdp.fully_sharded_data_parallel": _FSDP,
    "distributed.tensor": "DTensor distribute_tensor",
    "distributed.tensor._utils": "compute_local_shape_and_global_offset",
    "export": "ExportedProgram export",
    "fx": "GraphModule Proxy symbolic_trace",
    "hub": "help list load",
    "jit": "ScriptModule load save trace",
    "nn.attention.flex_attention": "AuxRequest BlockMask create_block_mask flex_attention",
    "nn.utils.prune": "BasePruningMethod L1Unstructured LnStructured RandomStructured RandomUnstructured "
    "l1_unstructured ln_structured random_structured random_unstructured",
    "onnx": "export",
    "overrides": "TorchFunctionMode",
    "profiler": "tensorboard_trace_handler",
    "torchvision.models": "VGG16_Weights vgg16",
    "utils.data.dataloader": "_BaseDataLoaderIter _MultiProcessingDataLoaderIter",
    "utils.data.datapipes.iter.combinatorics": "ShufflerIterDataPipe",
}
# These only describe, and libraries make some as they are imported. All that would take one is unbuilt.
_PLACEMENTS: dict[str, object] = {
    name: type(name, (), {"__init__": lambda self, *args, **kwargs: None})
    for name in ("Partial", "Placement", "Replicate", "Shard", "_StridedShard")
}


class FlopCounterMode:
    """Lightning makes one for every model, and reads that it has counted nothing. It cannot be entered."""

    def __init__(self, *args: object, **kwargs: object) -> None:
        self.get_total_flops, self.get_flop_counts = int, dict

    def __enter__(self) -> NoReturn:
        raise _refusal("torch.utils.flop_counter.FlopCounterMode")

    def __exit__(self, *exception: object) -> None:
        pass


_VALUES: dict[str, dict[str, object]] = {
    "": {"get_num_interop_threads": lambda: 1},  # ops run on the caller's thread
    "_C": {"_get_privateuse1_backend_name": lambda: "privateuseone"},
    "_dynamo": {"config": types.SimpleNamespace()}
    | {name: getattr(compiler, name) for name in ("OptimizedModule", "disable", "is_compiling", "reset")},
    "_dynamo.eval_frame": {"OptimizedModule": compiler.OptimizedModule},
    "_dynamo._trace_wrapped_higher_order_op": {"TransformGetItemToIndex": contextlib.nullcontext},
    "backends.cuda": {"sdp_kernel": lambda *args, **kwargs: contextlib.nullcontext()},
    # One generator serves every device. And a trace, as a capture, has no values to read.
    "cuda": {"default_generators": (), "is_current_stream_capturing": manner.is_capturing},
    "distributed.constants": {"default_pg_timeout": datetime.timedelta(minutes=30)},
    "distributed.tensor": _PLACEMENTS,
    "distributed.tensor.placement_types": _PLACEMENTS,
    "jit": {"Final": typing.Final, "annotate": lambda the_type, the_value: the_value},
    "jit.annotations": {"Dict": dict, "List": list, "Optional": typing.Optional, "Tuple": tuple},
    "nn.attention.flex_attention": {"_DEFAULT_SPARSE_BLOCK_SIZE": 128},
    "nn.common_types": {
        f"_{name}_{count}_t": kind | tuple[kind, ...]  # type: ignore[valid-type]
        for name, kind in (("size", int), ("ratio", float))
        for count in (*"123456", "any")
    },
    "torch_version": {"TorchVersion": TorchVersion},
    "types": {"Device": devices.device | str | int | None, "Number": int | float | bool},
    "utils.checkpoint": {"get_device_states": lambda *args: ([], [])},  # the CPU's generator serves them all
    "utils.flop_counter": {"FlopCounterMode": FlopCounterMode},
    "xpu": {"device_count": lambda: 0},
}


def _false(*args: object, **kwargs: object) -> bool:
    return False


def _ignore(*args: object, **kwargs: object) -> None:
    pass


def _refusal(name: str) -> NotImplementedError:
    return NotImplementedError(f"{name} is only a placeholder: torch is minitensor here, which lacks it")


def _path(module: str) -> str:
    return module if module.startswith("torchvision") else f"torch.{module}".rstrip(".")


def _unbuilt(module: str, name: str) -> type:
    """A class that may be subclassed and given to `isinstance`, but never called. It stands for a function too."""

    def refuse(*args: object, **kwargs: object) -> NoReturn:
        raise _refusal(f"{module}.{name}")

    return type(name, (), {"__module__": module, "__new__": refuse})


def _modules() -> dict[str, dict[str, Any]]:
    found: defaultdict[str, dict[str, Any]] = defaultdict(dict)
    for table, value in (_FALSE, _false), (_DECORATORS, compiler.allow_in_graph), (_HINTS, _ignore), (_UNBUILT, None):
        for module, names in table.items():
            path = _path(module)
            found[path] |= {name: value or _unbuilt(path, name) for name in names.split()}
    for module, values in _VALUES.items():
        found[_path(module)] |= values
    parents = {path.rsplit(".", up)[0] for path in found for up in range(1, path.count("."))}
    return {parent: {} for parent in parents} | found


MODULES = _modules()
