"""Shrinks each transformers model type, and one model of each timm family, and guesses at their inputs."""

import importlib
import inspect
import json
import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from tests.peers.zoo.models import Arrays, Json, load

# Ceilings for the integers of a config, by key. The first pattern that matches decides.
SHALLOW = {
    r".*vocab_size.*|.*codebook_size|num_hash_buckets": 512,
    r"(?!num_feat_extract|num_conv).*(layers?|_blocks)|depth": 2,
    r"first_k_dense_replace|n_group|topk_group|.*n_groups|.*shared_experts?": 1,
    r"(?!index_).*(experts_per_tok(en)?|top_?k(_experts)?|selected_experts)": 2,  # An indexer's scores have ties.
    r".*experts|.*expert_num": 4,
    r"sliding_window|(mamba_)?chunk_size": 8,
    r"max_(source|target)_positions|num_queries|.*(d_state|state_size)": 16,
    r"max_position_embeddings|n_positions|max_seq_len": 512,
    r".*(intermediate|ffn|_ff|inner|mlp|feed_?forward)(_hidden|_moe|_dense)?(_size|_dim)?(_mlp)?|dff|mamba_d_ssm": 128,
}
NARROW = SHALLOW | {
    r"mamba_(n|num)_heads|num_filters": 8,
    r".*(key_value|kv)_heads": 2,
    r".*heads?(?<!d_head)(?<!dim_head)": 4,
    r"qk_head_dim": 32,
    r".*(head_dim|head_size|d_head|dim_head|d_kv|kv_channels|_rank)|rotary_dim": 16,
    r"(?!feature_size|num_channels).*(hidden_size.*|_dim|d_model|n_embd|embed\w*_size|_width|channels|filters)|dim": 64,
    r"projection_size|upsample_groups": 64,
}
FULL_HEADS = {r"hidden_size|d_model": 512, r"head_dim": 128} | NARROW
BACKBONE = {"model_type": "resnet", "embedding_size": 16, "hidden_sizes": [16, 32, 48, 64], "depths": [1, 1, 1, 1]}
SIZE_WORDS = ("zepto", "atto", "femto", "pico", "nano", "xxs", "micro", "tiny", "_ti", "_xs", "mini", "_t", "small")


def shrink(config: Json, ceilings: dict[str, int]) -> Json:
    """Cut a config down by the names of its keys, keeping a layer of each kind."""
    if config.get("model_type") == "timm_backbone":
        return BACKBONE | {"out_indices": config.get("out_indices")}
    derived = {"per_layer_config"} | (set() if "depths" in config else {"stage_names", "out_features", "out_indices"})
    small = {k: shrink(v, ceilings) if isinstance(v, dict) else v for k, v in config.items() if k not in derived}
    depth = next((config[key] for key in ("num_hidden_layers", "num_layers", "n_layer") if config.get(key)), 0)
    lists = {k: v for k, v in config.items() if isinstance(v, list) and len(v) == depth and len(v) > 4}
    kinds = [[v[layer] for v in lists.values() if isinstance(v[0], str)] for layer in range(depth if lists else 0)]
    layers = sorted({0, 1, *(kinds.index(kind) for kind in kinds)})
    for key, value in config.items():
        ceiling = next((most for pattern, most in ceilings.items() if re.fullmatch(pattern, str(key))), None)
        if key in lists:
            small[key] = [value[layer] for layer in layers]
        elif type(value) is int and re.search(r"token_(id|index)$", key):
            small[key] = value if value < 512 else 400 + value % 100
        elif key == "num_heads" and "expand" in config and ceilings is NARROW:
            small[key] = 4 * config["expand"]
        elif key == "embed_dim" and type(value) is int and "depths" in config:
            small[key] = value // 4
        elif type(value) is int and ceiling:
            small[key] = len(layers) if value == depth and "layer" in key else min(value, ceiling)
        elif isinstance(value, list) and value and all(type(item) is int for item in value):
            if re.fullmatch(r".*depths|num_block_repeats|blocks_per_stage", key):
                small[key] = [min(item, 2) for item in value]
            elif key == "mrope_section" and ceilings is NARROW:
                small[key] = [2, 3, 3]
            elif re.fullmatch(r"(hidden_sizes|conv_dim|.*_channels)", key) and ceilings is not SHALLOW:
                small[key] = [item // 4 if item % 32 == 0 else item for item in value]
    if (config.get("num_key_value_heads") or 0) == config.get("num_attention_heads"):
        small["num_key_value_heads"] = small["num_attention_heads"]
    if type(config.get("image_size")) is int and type(config.get("patch_size")) is int and config["patch_size"] > 7:
        small["image_size"] = 4 * config["patch_size"]
    return small


def guess_inputs(kind: Any, config: Json) -> Iterator[Arrays]:
    """Inputs that a transformers model may take, the fullest first."""
    random, accepted = np.random.default_rng(0), inspect.signature(kind.forward).parameters
    flat = {k: v for part in config.values() if isinstance(part, dict) for k, v in part.items()}
    flat |= {k: v for k, v in (config | (config.get("vision_config") or {})).items() if v is not None}
    size = flat.get("image_size") or 64
    image = (flat.get("num_channels") or 3, *(size[-2:] if isinstance(size, list | tuple) else (size, size)))
    bins = next((flat[k] for k in ("num_mel_bins", "feature_size", "input_feat_per_channel") if flat.get(k)), 80)
    frames, past = flat.get("num_frames") or 2, flat.get("context_length") or 32
    shapes: dict[str, list[tuple[int, ...]]] = {
        "pixel_values": [image, (frames, *image)],
        "pixel_values_videos": [(frames, *image)],
        "input_values": [(4000,), (1, 4000), (flat.get("max_length") or 32, bins)],
        "input_features": [(bins, 32), (32, bins), (32, 160)],
        "past_values": [(past, flat.get("num_input_channels") or 1), (past,)],
    }
    decoder = {"decoder_input_ids": random.integers(3, 20, (2, 6))} if "decoder_input_ids" in accepted else {}
    text = {"input_ids": random.integers(3, 30, (2, 12)), "attention_mask": np.array([[1] * 12, [1] * 9 + [0] * 3])}
    text = {key: array for key, array in text.items() if key in accepted and "input_ids" in accepted}
    for name in filter(accepted.__contains__, shapes):
        for shape in shapes[name]:
            signal = {name: random.standard_normal((2, *shape), np.float32)} | decoder
            yield from [signal | text, signal] if text else [signal]
    if text:
        yield text | decoder


def candidates(library: str, name: str) -> Iterator[tuple[Json, list[Arrays]]]:
    """Recipes for a small model of this name, each with inputs to try, the most wanted first."""
    module = load(library)
    if library == "transformers":
        model = model_classes()[name]
        kind, default = getattr(module, model), json.loads(json.dumps(module.CONFIG_MAPPING[name]().to_dict()))
        options = {"use_cache": False} if "use_cache" in inspect.signature(kind.forward).parameters else {}
        for config in (shrink(default, ceilings) for ceilings in (NARROW, FULL_HEADS, SHALLOW)):
            yield {"model": model, "type": name, "config": config, "options": options}, list(guess_inputs(kind, config))
        return

    def rank(model: str) -> tuple[int, list[int]]:
        word = next((i for i, word in enumerate(SIZE_WORDS) if word in model), len(SIZE_WORDS))
        return -1 if model.startswith("test_") else word, [int(n) for n in re.findall(r"\d+", model)] or [99]

    for model in sorted(module.list_models(module=name), key=rank)[:3]:
        native = module.get_pretrained_cfg(model, allow_unregistered=True) or module.models.PretrainedCfg()
        for cut in ({"depth": 2}, {"depths": [1, 1, 2, 1]}, {}):
            for size in (64, native.input_size[-1]):
                config = {"num_classes": 10} | cut | ({"img_size": size} if native.fixed_input_size else {})
                # Two images: with one, PyTorch 2.13's batch norm gives wrong gradients before a transpose.
                image = np.random.default_rng(0).standard_normal((2, 3, size, size), np.float32)
                yield {"model": model, "config": config, "options": {}}, [{"x": image}]


def model_classes() -> dict[str, str]:
    """Each transformers model type's base model, or failing that a model with a head."""
    auto = importlib.import_module("transformers.models.auto.modeling_auto")
    tables = [table for name, table in vars(auto).items() if re.fullmatch(r"MODEL_FOR_\w+_NAMES", name)]
    pairs = [pair for table in (*tables, auto.MODEL_MAPPING_NAMES) for pair in table.items()]
    return {name: model if isinstance(model, str) else model[0] for name, model in pairs}


def all_names() -> list[str]:
    """Such as "transformers/bert" and "timm/resnet"."""
    types = sorted(model_classes())  # first, as transformers must not meet the placeholder that timm gets
    return [*(f"transformers/{name}" for name in types), *(f"timm/{name}" for name in load("timm").list_modules())]
