"""Gives llama.cpp the same weights. It needs llama-quantize and llama-bench on PATH, and the `gguf` package."""

import importlib.util
import json
import shutil
import subprocess
import sys
from pathlib import Path

import minitensor as flow

RUNS = 3
_NAMES = {
    "embed_tokens": "token_embd",
    "norm": "output_norm",
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    "o_proj": "attn_output",
    "down_proj": "ffn_down",
    "qkv_proj": "attn_q attn_k attn_v",
    "gate_up_proj": "ffn_gate ffn_up",
}


def absence():
    """Why it cannot be run, or nothing."""
    if missing := [name for name in ("llama-quantize", "llama-bench") if not shutil.which(name)]:
        return f"{missing[0]} is not on PATH"
    return "" if importlib.util.find_spec("gguf") else "the gguf package is not installed"


def instructions():
    """The widest that its build uses. conda-forge's is made for any x86, and so is far slower than one made here."""
    library = Path(shutil.which("llama-bench")).resolve().parent.parent / "lib" / "libggml-cpu.so"
    if not library.exists():
        return "unknown"
    code = "import ctypes, sys; print(next(x for x in sys.argv[2:] if ctypes.CDLL(sys.argv[1])[f'ggml_cpu_has_{x}']()))"
    command = [sys.executable, "-c", code, library, "avx512", "avx2", "avx", "sse3", "neon"]
    return subprocess.run(command, capture_output=True, text=True).stdout.strip().upper() or "unknown"


def _views(model):
    """By their names in a GGUF file, the weights of examples/chat.py's model, with their elements in its order."""
    config = model.config
    for path, weight in model.named_parameters():
        *block, layer, _ = path.split(".")
        names, shared = _NAMES[layer].split(), config.num_key_value_heads * config.head_size
        parts = weight.split([config.hidden_size, shared, shared]) if layer == "qkv_proj" else weight.chunk(len(names))
        for name, part in zip(names, parts, strict=True):
            if name in ("attn_q", "attn_k"):  # it turns neighbours together, where we turn a head's halves
                part = part.unflatten(0, (-1, 2, config.head_size // 2)).transpose(1, 2)
            yield f"blk.{block[1]}.{name}.weight" if block else f"{name}.weight", part


def write(model, path):
    """With no vocabulary, which timing does not need."""
    import gguf

    config, writer = model.config, gguf.GGUFWriter(path, "llama")
    writer.add_context_length(8192)
    writer.add_vocab_size(config.vocab_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_rope_freq_base(config.rope_theta)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_tokenizer_model("none")
    for name, view in _views(model):
        writer.add_tensor(name, (view.flatten(0, -2) if view.ndim > 1 else view).contiguous().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def quantize(source, path, kind):
    subprocess.run(["llama-quantize", source, path, kind], check=True, capture_output=True)


def read_into(model, path):
    """Give a model of floats the values that a file's codes stand for. Returns the bytes of the file's weights."""
    import gguf

    stored = {x.name: x for x in gguf.GGUFReader(path).tensors}
    for name, view in _views(model):
        view.copy_(flow.tensor(gguf.dequantize(stored[name].data, stored[name].tensor_type)).view(view.shape))
    return sum(int(x.n_bytes) for x in stored.values())


def seconds_a_token(path, prompt, tokens, threads):
    """After a prompt of that length, at best, with or without its fused attention. It samples nothing."""
    options = {"-m": path, "-p": 0, "-d": prompt, "-n": tokens, "-t": threads, "-r": RUNS, "-fa": "0,1", "-o": "json"}
    command = ["llama-bench", *(str(word) for pair in options.items() for word in pair)]
    runs = json.loads(subprocess.run(command, check=True, capture_output=True).stdout)
    return min(min(run["samples_ns"]) for run in runs) / 1e9 / tokens
