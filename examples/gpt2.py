"""Generate text with GPT-2, after fine-tuning it on a text file if you give one. It needs the `text` extra.

python examples/gpt2.py --prompt "The best way to learn is"
python examples/gpt2.py --train book.txt --budget 2GB --save mine
python examples/gpt2.py --model mine --prompt "Chapter 1"
"""

import argparse
import codecs
import dataclasses
import json
import math
import os
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from tqdm import tqdm

import minitensor as flow
from minitensor import nn
from minitensor.nn import functional as F

Cache = list[flow.Tensor]  # one layer's keys and values so far, or nothing yet

MOST_TEXT_BYTES = 64 << 20


@dataclasses.dataclass
class Config:
    """The names are those of a checkpoint's config.json."""

    n_layer: int = 12
    n_head: int = 12
    n_embd: int = 768
    n_positions: int = 1024
    vocab_size: int = 50257
    layer_norm_epsilon: float = 1e-5
    embd_pdrop: float = 0.1
    attn_pdrop: float = 0.1
    resid_pdrop: float = 0.1


class Attention(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.heads, self.dropout = config.n_head, config.attn_pdrop
        self.c_attn, self.c_proj = nn.Linear(config.n_embd, 3 * config.n_embd), nn.Linear(config.n_embd, config.n_embd)

    def forward(self, x: flow.Tensor, cache: Cache | None) -> flow.Tensor:
        """With a cache that is not empty, `x` is one token."""
        q, k, v = self.c_attn(x).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        is_causal = not cache
        if cache:
            k, v = flow.cat([cache[0], k], dim=2), flow.cat([cache[1], v], dim=2)
        if cache is not None:
            cache[:] = k, v
        mixed = F.scaled_dot_product_attention(q, k, v, dropout_p=self.dropout * self.training, is_causal=is_causal)
        return self.c_proj(mixed.transpose(1, 2).flatten(2))


class Block(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        width = config.n_embd
        self.ln_1, self.attn = nn.LayerNorm(width, config.layer_norm_epsilon), Attention(config)
        self.ln_2, self.mlp = nn.LayerNorm(width, config.layer_norm_epsilon), nn.Module()
        self.mlp.c_fc, self.mlp.c_proj = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)
        self.dropout = nn.Dropout(config.resid_pdrop)

    def forward(self, x: flow.Tensor, cache: Cache | None) -> flow.Tensor:
        x = x + self.dropout(self.attn(self.ln_1(x), cache))
        return x + self.dropout(self.mlp.c_proj(F.gelu(self.mlp.c_fc(self.ln_2(x)), approximate="tanh")))


class GPT2(nn.Module):
    """From tokens [batch, length], their features. The head is tied to the embedding."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.config, self.dropout = config, nn.Dropout(config.embd_pdrop)
        self.wte, self.wpe = (
            nn.Embedding(config.vocab_size, config.n_embd),
            nn.Embedding(config.n_positions, config.n_embd),
        )
        self.h = nn.ModuleList(Block(config) for _ in range(config.n_layer))
        self.ln_f = nn.LayerNorm(config.n_embd, config.layer_norm_epsilon)

    def forward(self, tokens: flow.Tensor, caches: list[Cache] | None = None) -> flow.Tensor:
        start = caches[0][0].size(2) if caches and caches[0] else 0
        x = self.dropout(self.wte(tokens) + self.wpe.weight[start : start + tokens.size(1)])
        for place, block in enumerate(self.h):
            x = block(x, caches[place] if caches else None)
        return self.ln_f(x)

    def logits(self, features: flow.Tensor) -> flow.Tensor:
        return F.linear(features, self.wte.weight)

    def loss(self, tokens: flow.Tensor) -> flow.Tensor:
        """Of predicting each token from those before it. The logits would be most of a step's memory."""
        features, targets = self(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten()
        return F.linear_cross_entropy(features, self.wte.weight, targets)


def transposed_where_linear(weights: dict[str, flow.Tensor]) -> dict[str, flow.Tensor]:
    """Published checkpoints keep a linear layer's weight as [in, out]."""
    return {name: x.t() if ".c_" in name and x.ndim == 2 else x for name, x in weights.items()}


def fetch(source: str, name: str) -> str:
    """The path of a file in a folder, or in a repository of the Hugging Face Hub."""
    if os.path.isdir(source):
        return os.path.join(source, name)
    from huggingface_hub import hf_hub_download

    try:
        return hf_hub_download(source, name)
    except Exception as error:  # the kinds differ between versions of the client
        raise OSError(f"{source} is no folder, and its {name} cannot be downloaded: {error}") from error


def load_model(source: str) -> GPT2:
    settings = json.loads(Path(fetch(source, "config.json")).read_bytes())
    usual = {"model_type": "gpt2", "activation_function": "gelu_new", "scale_attn_weights": True}
    usual |= {"scale_attn_by_inverse_layer_idx": False, "tie_word_embeddings": True}
    if odd := [name for name, value in usual.items() if settings.get(name, value) != value]:
        raise ValueError(f"{source} is not a plain GPT-2: its {odd[0]} is {settings[odd[0]]!r}")
    model = GPT2(Config(**{name: settings[name] for name in vars(Config()) if name in settings}))
    saved = flow.load(fetch(source, "model.safetensors"), map_location="cpu")
    unused = ".attn.bias", ".attn.masked_bias", "lm_head.weight"  # causal masks, and the embedding again
    weights = {name.removeprefix("transformer."): x for name, x in saved.items() if not name.endswith(unused)}
    model.load_state_dict(transposed_where_linear(weights))
    return model


def save_model(model: GPT2, source: str, folder: str) -> None:
    """In the published layout, so that --model and other libraries can read it."""
    for name in ("config.json", "tokenizer.json"):
        Path(folder, f".{name}").write_bytes(Path(fetch(source, name)).read_bytes())
        os.replace(Path(folder, f".{name}"), Path(folder, name))
    weights = transposed_where_linear(model.state_dict())
    flow.save({name: x.to("cpu").contiguous() for name, x in weights.items()}, Path(folder, "model.safetensors"))


@flow.no_grad()
def generate(model: GPT2, prompt: list[int], count: int, temperature: float, top_k: int) -> Iterator[int]:
    """Each new token costs one position's work, as the keys and values of the earlier ones are kept."""
    caches: list[Cache] = [[] for _ in model.eval().h]
    tokens = flow.tensor([prompt], device=model.wte.weight.device)
    for _ in range(count):
        best = model.logits(model(tokens, caches)[0, -1]).float().topk(min(top_k, model.config.vocab_size))
        chosen = flow.multinomial((best.values / temperature).softmax(0), 1) if temperature else [0]
        tokens = best.indices[chosen].view(1, 1)
        yield tokens.item()


def read_text(path: str) -> str:
    """UTF-8, or UTF-16 with a byte order mark, with any line endings."""
    with open(path, "rb") as file:
        data = file.read(MOST_TEXT_BYTES + 1)
    if len(data) > MOST_TEXT_BYTES:
        raise ValueError(f"{path} is larger than {MOST_TEXT_BYTES >> 20} MiB, the most that this example takes")
    try:
        text = data.decode("utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 at byte {error.start}; save it as UTF-8") from None
    if "\0" in text:
        raise ValueError(f"{path} is not UTF-8 text, as it has zero bytes; save it as UTF-8")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def make_step(model: GPT2, args: argparse.Namespace) -> Callable[[flow.Tensor], flow.Tensor]:
    """A function that trains on a batch of tokens, and returns their loss."""
    optimizer = flow.optim.AdamW(model.train().parameters(), lr=args.lr)
    scaler, half = flow.amp.GradScaler(enabled=args.amp == "float16"), getattr(flow, args.amp or "float16")

    def step(tokens: flow.Tensor) -> flow.Tensor:
        with flow.autocast(tokens.device.type, half, enabled=bool(args.amp)):
            loss = model.loss(tokens)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        return loss

    if not args.graph:
        return step

    class Training(nn.Graph):
        def build(self, tokens: flow.Tensor) -> flow.Tensor:
            loss = model.loss(tokens)
            loss.backward()
            return loss

    graph = Training()
    graph.model = model
    graph.add_optimizer(optimizer)
    graph.set_grad_scaler(scaler)
    graph.config.enable_amp(bool(args.amp), dtype=half)
    return graph


def fine_tune(model: GPT2, text: list[int], args: argparse.Namespace) -> None:
    """On windows from random places in the text."""
    length = min(args.length, model.config.n_positions, len(text) - 1)
    if length < 1:
        raise ValueError(f"{args.train} has too little text to train on")
    tokens, step, device = flow.tensor(text), make_step(model, args), model.wte.weight.device
    memory, losses, start = flow.cuda if device.type == "cuda" else flow.cpu, list[float](), time.perf_counter()
    with tqdm(range(args.steps), desc="Fine-tuning", unit="step", leave=False) as bar:
        for _ in bar:
            places = flow.randint(len(text) - length, (args.batch_size, 1)) + flow.arange(length + 1)
            losses.append(step(tokens[places].to(device)).item())
            if not math.isfinite(losses[-1]):
                raise ValueError(f"the loss became {losses[-1]}; try a lower --lr")
            speed = len(losses) * args.batch_size * length / (time.perf_counter() - start)
            peak = memory.max_memory_allocated() / 2**20
            bar.set_postfix_str(f"loss {losses[-1]:.3f}, {speed:.0f} tokens/s, peak {peak:.0f} MiB", refresh=False)
    print(f"Loss {losses[0]:.3f} at the first step, and {losses[-1]:.3f} at the last", file=sys.stderr)


def parse_arguments(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)

    def add(flag: str, default: Any, meaning: str, least: float | None = None, **options: Any) -> None:
        def number(text: str) -> float:
            if least is not None and not least <= type(default)(text) < math.inf:
                raise argparse.ArgumentTypeError(f"must be finite and at least {least}")
            return type(default)(text)

        options |= {} if least is None else {"type": number}
        parser.add_argument(flag, default=default, help=meaning + f" (default: {default})" * bool(default), **options)

    add("--model", "distilbert/distilgpt2", "a Hugging Face name, such as openai-community/gpt2, or a folder")
    add("--prompt", "Once upon a time", "the text to go on from")
    add("--tokens", 40, "how many to generate at most", least=0)
    add("--temperature", 0.8, "0 always takes the likeliest token", least=0)
    add("--top-k", 40, "choose among so many of the likeliest", least=1)
    add("--seed", 0, "for sampling, dropout and the windows of text", least=0)
    add("--device", None, "cpu, cuda or cuda:N (default: the GPU if there is one)")
    add("--train", None, "fine-tune on this text first", metavar="FILE")
    add("--steps", 50, "of fine-tuning", least=1)
    add("--batch-size", 4, "windows in a step", least=1)
    add("--length", 128, "tokens in a window", least=1)
    add("--lr", 5e-5, "AdamW's learning rate", least=0)
    add("--save", None, "write the model here", metavar="FOLDER")
    add("--budget", None, "keep the device's memory within a size such as 2GB, or auto", metavar="SIZE")
    add("--graph", False, "compile the training step into an nn.Graph", action="store_true")
    add("--amp", None, "train in mixed precision", nargs="?", const="float16", choices=["float16", "bfloat16"])
    return parser.parse_args(argv)


def run(args: argparse.Namespace) -> None:
    try:
        from tokenizers import Tokenizer
    except ImportError:
        raise ImportError("this example needs the text extra: pip install '.[text]' in minitensor's checkout") from None
    device, text = args.device or ("cuda" if flow.cuda.is_available() else "cpu"), args.train and read_text(args.train)
    if args.budget:
        flow.remat.set_budget(args.budget, devices=[device])
    if args.save:
        os.makedirs(args.save, exist_ok=True)
    model = load_model(args.model).to(device)
    tokenizer = Tokenizer.from_file(fetch(args.model, "tokenizer.json"))
    if hasattr(tokenizer, "compile"):  # tokenizers 1 needs it, and the 0.23 that transformers installs lacks it
        tokenizer = tokenizer.compile()
    end = model.config.vocab_size - 1  # of a text, which is also what one starts after
    tokens = tokenizer.encode(args.prompt).ids or [end]
    if len(tokens) + args.tokens > model.config.n_positions:
        raise ValueError(
            f"the prompt's {len(tokens)} tokens and --tokens must add up to {model.config.n_positions} at most"
        )
    flow.manual_seed(args.seed)
    if args.train:
        fine_tune(model, tokenizer.encode(text).ids, args)
    if args.save:
        save_model(model, args.model, args.save)
    for token in generate(model, tokens.copy(), args.tokens, args.temperature, args.top_k):
        if token == end:
            break
        tokens.append(token)
    print(tokenizer.decode(tokens))


def main(argv: list[str] | None = None) -> None:
    try:
        run(parse_arguments(argv))
    except (OSError, ValueError, ImportError, RuntimeError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)


if __name__ == "__main__":
    main()
