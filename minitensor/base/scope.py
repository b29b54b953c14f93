"""The parts of OneFlow that minitensor leaves out on purpose. Asking for one says so by name."""

_FEATURES = {
    "global tensors": "to_global to_local local_to_global global_to_global placement global_view",
    "SBP": "sbp",
    "ZeRO": "enable_zero set_zero_redundancy_optimizer_mode",
    "auto-parallel": "enable_auto_parallel enable_auto_parallel_ignore_user_sbp_config enable_auto_parallel_trunk_algo "
    "enable_auto_parallel_sbp_collector set_auto_parallel_computation_cost_ratio set_auto_parallel_wait_time "
    "enable_auto_memory set_stage",
    "sparse updates": "SparseOptimizer is_sparse=True",
    "LAMB": "LAMB",
    "FTRL": "FTRL Ftrl",
    "OFRecord": "OFRecordReader OFRecordRawDecoder OFRecordImageDecoder OFRecordImageDecoderRandomCrop "
    "OFRecordImageGpuDecoderRandomCropResize OFRecordBytesDecoder",
    "flow._C": "_C",
}
_FEATURE_OF = {name: feature for feature, names in _FEATURES.items() for name in names.split()}


def out_of_scope(name: str) -> str:
    return f"{name}: OneFlow's feature '{_FEATURE_OF[name]}' is out of minitensor's scope"


def missing(owner: str, name: str) -> AttributeError:
    """The error for a name that something lacks."""
    return AttributeError(out_of_scope(name) if name in _FEATURE_OF else f"{owner} has no attribute {name!r}")
