"""Stream an answer from a small Llama, by default SmolLM2-135M-Instruct. It needs the `text` extra.

python examples/chat.py "Why is the sky blue?"
python examples/chat.py --bits 4 --budget 200MB
"""

import argparse
import dataclasses
import itertools
import json
import math
import os
import sys
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import minitensor as flow
from minitensor import nn
from minitensor.nn import functional as F

SYSTEM = "You are a helpful AI assistant named SmolLM, trained by Hugging Face"
TURN = "<|im_end|>\n<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n"
TYPICAL = f"<|im_start|>system\n{SYSTEM}" + TURN.format("Why is the sky blue?")
PROMPT_CHUNK = 128  # tokens that are read at once, so that a long prompt takes no more memory than a short one
# Layers that read the same input are one layer here, so their weights are one stream.
JOINED = {"qkv_proj": ("q_proj", "k_proj", "v_proj"), "gate_up_proj": ("gate_proj", "up_proj")}


@dataclasses.dataclass
class Config:
    """The names are those of a checkpoint's config.json."""

    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_hidden_layers: int
    num_attention_heads: int
    num_key_value_heads: int
    rms_norm_eps: float = 1e-6
    rope_theta: float = 10000.0
    tie_word_embeddings: bool = False

    @property
    def head_size(self) -> int:
        return self.hidden_size // self.num_attention_heads


class Block(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        width, self.heads = config.hidden_size, (config.num_attention_heads, config.num_key_value_heads)
        self.input_layernorm = nn.RMSNorm(width, config.rms_norm_eps)
        self.qkv_proj = nn.Linear(width, width + 2 * self.heads[1] * config.head_size, bias=False)
        self.o_proj = nn.Linear(width, width, bias=False)
        self.post_attention_layernorm = nn.RMSNorm(width, config.rms_norm_eps)
        self.gate_up_proj = nn.Linear(width, 2 * config.intermediate_size, bias=False)
        self.down_proj = nn.Linear(config.intermediate_size, width, bias=False)
        self.register_buffer("cache", None, persistent=False)  # [keys' heads and then values', length, head size]

    def forward(self, x: flow.Tensor, places: flow.Tensor, turns: list[flow.Tensor], seen: flow.Tensor) -> flow.Tensor:
        """`x` is [tokens, width], and `seen` says which places each of them attends to."""
        (heads, shared), (cos, sin) = self.heads, turns
        qkv = self.qkv_proj(self.input_layernorm(x)).unflatten(1, (heads + 2 * shared, 2, -1))
        qkv = (qkv * cos + qkv.flip(2) * sin).flatten(2).transpose(0, 1)
        keys, values = self.cache.index_copy_(1, places, qkv[heads:])[None, :, : seen.size(1)].chunk(2, 1)
        mixed = F.scaled_dot_product_attention(qkv[None, :heads], keys, values, seen, enable_gqa=True)
        x = x + self.o_proj(mixed[0].transpose(0, 1).flatten(1))
        gate, up = self.gate_up_proj(self.post_attention_layernorm(x)).chunk(2, 1)
        return x + self.down_proj(F.silu(gate) * up)


class Llama(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.config, self.embed_tokens = config, nn.Embedding(config.vocab_size, config.hidden_size)
        self.layers = nn.ModuleList(Block(config) for _ in range(config.num_hidden_layers))
        self.norm = nn.RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.lm_head = nn.Linear(config.hidden_size, config.vocab_size, bias=False)
        if config.tie_word_embeddings:
            self.lm_head.weight = self.embed_tokens.weight

    def make_caches(self, length: int) -> None:
        for block in self.layers:
            block.cache = self.norm.weight.new_zeros(2 * self.config.num_key_value_heads, length, self.config.head_size)

    def turns(self, places: flow.Tensor) -> list[flow.Tensor]:
        """Rotary positions, as factors for each head's two halves and for those swapped. Values turn by no angle."""
        config, half, device = self.config, self.config.head_size // 2, places.device
        rates = config.rope_theta ** (flow.arange(half, device=device) / -half)
        heads = flow.arange(config.num_attention_heads + 2 * config.num_key_value_heads, device=device)
        turning = heads < config.num_attention_heads + config.num_key_value_heads
        angles = places.view(-1, 1, 1, 1) * rates * flow.tensor([[-1.0], [1.0]], device=device)
        pairs = zip((angles.cos(), angles.sin()), (1.0, 0.0), strict=True)
        return [flow.where(turning.view(-1, 1, 1), x, still).to(self.norm.weight.dtype) for x, still in pairs]

    def forward(self, tokens: flow.Tensor, places: flow.Tensor, end: int) -> flow.Tensor:
        """The features of tokens at these places, all before `end`. The caches hold earlier tokens, and gain these."""
        x, turns = self.embed_tokens(tokens), self.turns(places)
        seen = flow.arange(end, device=places.device) <= places[:, None]
        for block in self.layers:
            x = block(x, places, turns, seen)
        return self.norm(x)


def sample(logits: flow.Tensor, temperature: float, top_k: int, top_p: float) -> flow.Tensor:
    """One of the `top_k` likeliest tokens, and of the fewest among those whose chances add up to `top_p`."""
    if not temperature:
        return logits.argmax(0, keepdim=True)
    best = logits.topk(min(top_k, len(logits)))
    chances = ((best.values - best.values[0]).float() / temperature).softmax(0)
    kept = chances * (chances.cumsum(0) - chances <= top_p)
    # Over an exponential draw, each is the greatest in proportion to its chance.
    return best.indices.gather(0, (kept / flow.empty_like(kept).exponential_()).argmax(0, keepdim=True))


class Decoder(nn.Graph):
    """One token in, and the next out. The place is a tensor and the caches never grow, so one trace serves them all."""

    def __init__(self, model: Llama, length: int, temperature: float = 0, top_k: int = 40, top_p: float = 1) -> None:
        super().__init__()
        self.model, self.length, self.sampling = model, length, (temperature, top_k, top_p)
        model.make_caches(length)

    def build(self, token: flow.Tensor, place: flow.Tensor) -> tuple[flow.Tensor, flow.Tensor]:
        logits = self.model.lm_head(self.model(token, place, self.length))
        return sample(logits[0], *self.sampling), place + 1


def generate(decoder: Decoder, prompt: list[int], start: int = 0) -> Iterator[int]:
    """The tokens that follow, until the caches are full. They hold the first `start` of the prompt already."""
    tokens, last = flow.tensor(prompt, device=decoder.model.norm.weight.device), len(prompt) - 1
    places = flow.arange(len(prompt), device=tokens.device)
    for first in range(start, last, PROMPT_CHUNK):
        end = min(first + PROMPT_CHUNK, last)
        decoder.model(tokens[first:end], places[first:end], end)
    token, place = tokens[last:].clone(), places[last:].clone()
    for _ in range(last, decoder.length):
        token, place = decoder(token, place)
        yield token.item()


def fetch(source: str, name: str) -> str:
    """The path of a file in a folder, or in a repository of the Hugging Face Hub."""
    if os.path.isdir(source):
        if not os.path.isfile(path := os.path.join(source, name)):
            raise FileNotFoundError(f"{source} has no {name}")
        return path
    from huggingface_hub import hf_hub_download

    try:
        return hf_hub_download(source, name)
    except Exception as error:  # the kinds differ between versions of the client
        raise OSError(f"{source} is no folder, and its {name} cannot be downloaded: {error}") from error


def read_config(source: str) -> Config:
    settings = json.loads(Path(fetch(source, "config.json")).read_bytes())
    settings |= settings.get("rope_parameters") or {}
    usual = {"model_type": "llama", "hidden_act": "silu", "attention_bias": False, "mlp_bias": False}
    usual |= {"rope_scaling": None, "rope_type": "default"}
    if odd := [name for name, value in usual.items() if settings.get(name, value) != value]:
        raise ValueError(f"{source} is not a plain Llama: its {odd[0]} is {settings[odd[0]]!r}")
    settings.setdefault("num_key_value_heads", settings.get("num_attention_heads"))
    values = {field.name: settings.get(field.name, field.default) for field in dataclasses.fields(Config)}
    if missing := [name for name, value in values.items() if value is dataclasses.MISSING]:
        raise ValueError(f"the config.json of {source} has no {missing[0]}")
    return Config(**values)


def load_model(source: str, dtype: flow.dtype = flow.float32, device: str = "cpu") -> Llama:
    with flow.device("meta"):
        model = Llama(read_config(source)).requires_grad_(False)
    saved = flow.load(fetch(source, "model.safetensors"), map_location="cpu", mmap=True)
    saved = {name.removeprefix("model.").replace("self_attn.", "").replace("mlp.", ""): x for name, x in saved.items()}

    def read(name: str) -> flow.Tensor:
        layer = name.split(".")[-2]
        keys = [name.replace(layer, part) for part in JOINED.get(layer, [layer])]
        if missing := [key for key in keys if key not in saved]:
            raise ValueError(f"{source} has no weight for {missing[0]}")
        return flow.cat([saved[key] for key in keys]).to(device, dtype)

    weights = {name: read(name) for name, _ in model.named_parameters()}
    model.load_state_dict(weights, strict=False, assign=True)  # a tied head gets the embedding's
    return model.eval()


def quantize(model: Llama, bits: int, text: list[int]) -> None:
    """A few tokens are enough to show which inputs of each layer are large, and so which weights matter the most."""
    tokens = flow.tensor(text, device=model.norm.weight.device)
    model.make_caches(len(text))
    places = flow.arange(len(text), device=tokens.device)
    nn.utils.quantize_(model, bits, calibrate=lambda: model(tokens, places, len(text)))


def show(tokenizer: Any, tokens: Iterable[int]) -> list[int]:
    """Print tokens as they come. One may end within a character, which then waits for the next."""
    answer, shown, times = list[int](), 0, list[float]()
    for token in tokens:
        answer.append(token)
        times.append(time.perf_counter())
        if not (text := tokenizer.decode(answer[shown:])).endswith("\ufffd"):
            print(text, end="", flush=True)
            shown = len(answer)
    print(tokenizer.decode(answer[shown:]), flush=True)
    if len(answer) > 1:
        print(f"[{len(answer)} tokens, {(len(answer) - 1) / (times[-1] - times[0]):.0f} a second]", file=sys.stderr)
    return answer


def questions(args: argparse.Namespace) -> Iterator[str]:
    if args.question is not None:
        yield args.question
        return
    while True:
        try:
            yield input("> " * sys.stdin.isatty())
        except EOFError:
            return


def run(args: argparse.Namespace) -> None:
    try:
        from tokenizers import Tokenizer
    except ImportError:
        raise ImportError("this example needs the text extra: pip install '.[text]' in minitensor's checkout") from None
    device = args.device or ("cuda" if flow.cuda.is_available() else "cpu")
    if args.budget:
        flow.remat.set_budget(args.budget, devices=[device])
    tokenizer = Tokenizer.from_file(fetch(args.model, "tokenizer.json"))
    if hasattr(tokenizer, "compile"):  # tokenizers 1 needs it, and the 0.23 that transformers installs lacks it
        tokenizer = tokenizer.compile()
    end, *rest = tokenizer.encode("<|im_end|>").ids
    if rest:
        raise ValueError(f"{args.model} has no <|im_end|> token, so it does not chat in the ChatML format")
    model = load_model(args.model, getattr(flow, args.dtype), device)
    if args.bits:
        quantize(model, args.bits, tokenizer.encode(TYPICAL).ids)
    decoder = Decoder(model, args.context, args.temperature, args.top_k, args.top_p)
    flow.manual_seed(args.seed)
    text, opening = list[int](), f"<|im_start|>system\n{args.system}"
    for question in questions(args):
        held = max(len(text) - 1, 0)  # an answer's last token may not have been read yet
        text, opening = text + tokenizer.encode(opening + TURN.format(question)).ids, ""
        if len(text) > args.context:
            raise ValueError(f"the chat has {len(text)} tokens, and --context is {args.context}")
        tokens = itertools.islice(generate(decoder, text, held), args.tokens)
        text = text + show(tokenizer, itertools.takewhile(lambda token: token != end, tokens))


def parse_arguments(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)

    def add(flag: str, default: Any, meaning: str, least: float | None = None, **options: Any) -> None:
        def number(text: str) -> float:
            if least is not None and not least <= type(default)(text) < math.inf:
                raise argparse.ArgumentTypeError(f"must be finite and at least {least}")
            return type(default)(text)

        options |= {} if least is None else {"type": number}
        parser.add_argument(flag, default=default, help=meaning + f" (default: {default})" * bool(default), **options)

    add("question", None, "with none, each line of the input is a question", nargs="?")
    add("--model", "HuggingFaceTB/SmolLM2-135M-Instruct", "a Hugging Face name, or a folder")
    add("--system", SYSTEM, "what the model is told first")
    add("--bits", None, "quantise the weights", type=int, choices=[8, 4])
    add("--dtype", "float32", "of the other weights, and the activations", choices=["float32", "bfloat16", "float16"])
    add("--budget", None, "keep the device's memory within a size such as 200MB, or auto", metavar="SIZE")
    add("--device", None, "cpu, cuda or cuda:N (default: the GPU if there is one)")
    add("--tokens", 256, "in an answer, at most", least=1)
    add("--context", 1024, "tokens in the whole chat, at most", least=1)
    add("--temperature", 0.3, "0 always takes the likeliest token", least=0)
    add("--top-k", 40, "choose among so many of the likeliest", least=1)
    add("--top-p", 0.9, "and among the fewest whose chances add up to this", least=0)
    add("--seed", 0, "for sampling", least=0)
    return parser.parse_args(argv)


def main(argv: list[str] | None = None) -> None:
    try:
        run(parse_arguments(argv))
    except (OSError, ValueError, ImportError, RuntimeError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)


if __name__ == "__main__":
    main()
