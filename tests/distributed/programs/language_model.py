"""A small GPT's training script, which makes the calls that nanoGPT makes. Only its imports know of minitensor.

Its arguments are a folder, which holds the tokens as tokens.bin and gets the checkpoint, and the step to stop at.
"""

import inspect
import os
import sys
from contextlib import nullcontext

import numpy as np

import minitensor as torch
import minitensor.nn as nn
from minitensor.distributed import destroy_process_group, init_process_group
from minitensor.nn import functional as F
from minitensor.nn.parallel import DistributedDataParallel

SHAPE = {"vocabulary": 16, "context": 12, "width": 32, "heads": 2, "depth": 2}
CONTEXT, ROWS, MICRO_BATCHES, REPORT_EVERY = 8, 4, 4, 10


class Norm(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.gain = nn.Parameter(torch.ones(width))

    def forward(self, x):
        return F.layer_norm(x, self.gain.shape, self.gain, None, 1e-5)


class Layer(nn.Module):
    def __init__(self, width, heads):
        super().__init__()
        self.heads, self.norm, self.forget = heads, Norm(width), nn.Dropout(0.05)
        self.fan_out, self.fan_in = nn.Linear(width, 3 * width, bias=False), nn.Linear(width, width, bias=False)
        self.think = nn.Sequential(Norm(width), nn.Linear(width, 2 * width), nn.GELU(), nn.Linear(2 * width, width))

    def forward(self, x):
        rows, length, width = x.size()
        parts = self.fan_out(self.norm(x)).split(width, dim=2)
        by_head = [part.view(rows, length, self.heads, -1).transpose(1, 2) for part in parts]
        mixed = F.scaled_dot_product_attention(*by_head, attn_mask=None, dropout_p=0.05 * self.training, is_causal=True)
        x = x + self.forget(self.fan_in(mixed.transpose(1, 2).contiguous().view(rows, length, width)))
        return x + self.think(x)


class LanguageModel(nn.Module):
    def __init__(self, vocabulary, context, width, heads, depth):
        super().__init__()
        self.tables = nn.ModuleDict({"token": nn.Embedding(vocabulary, width), "place": nn.Embedding(context, width)})
        self.layers = nn.ModuleList([*(Layer(width, heads) for _ in range(depth)), Norm(width)])
        self.head = nn.Linear(width, vocabulary, bias=False)
        self.tables.token.weight = self.head.weight
        self.apply(self.start_small)

    @staticmethod
    def start_small(module):
        if isinstance(module, nn.Linear | nn.Embedding):
            torch.nn.init.normal_(module.weight, mean=0.0, std=0.02)
        if getattr(module, "bias", None) is not None:
            torch.nn.init.zeros_(module.bias)

    def shorten(self, context):
        self.tables.place.weight = nn.Parameter(self.tables.place.weight[:context])

    def forward(self, tokens, following=None):
        places = torch.arange(0, tokens.size(1), dtype=torch.long, device=tokens.device)
        x = self.tables.token(tokens) + self.tables.place(places)
        for layer in self.layers:
            x = layer(x)
        if following is None:
            return self.head(x[:, [-1], :]), None
        logits = self.head(x)
        return logits, F.cross_entropy(logits.view(-1, logits.size(-1)), following.view(-1), ignore_index=-1)

    @torch.no_grad()
    def go_on(self, tokens, count, top_k):
        for _ in range(count):
            logits = self(tokens[:, -CONTEXT:])[0][:, -1, :] / 0.8
            logits[logits < torch.topk(logits, top_k)[0][:, [-1]]] = -float("inf")
            tokens = torch.cat((tokens, torch.multinomial(F.softmax(logits, dim=-1), num_samples=1)), dim=1)
        return tokens


def draw_batch(folder, device):
    tokens = np.memmap(os.path.join(folder, "tokens.bin"), dtype=np.uint16, mode="r")
    starts = torch.randint(len(tokens) - CONTEXT, (ROWS,))
    for shift in (0, 1):
        rows = [torch.from_numpy(tokens[at + shift : at + shift + CONTEXT].astype(np.int64)) for at in starts]
        batch = torch.stack(rows)
        yield batch if device == "cpu" else batch.pin_memory().to(device, non_blocking=True)


def make_optimizer(model, on_gpu):
    trained = [parameter for _, parameter in model.named_parameters() if parameter.requires_grad]
    groups = [
        {
            "params": [parameter for parameter in trained if (parameter.dim() >= 2) == decays],
            "weight_decay": decays / 10,
        }
        for decays in (True, False)
    ]
    assert "fused" in inspect.signature(torch.optim.AdamW).parameters
    return torch.optim.AdamW(groups, lr=1.0, betas=(0.9, 0.95), fused=on_gpu)


def main(folder, last_step):
    shared, on_gpu = "RANK" in os.environ, torch.cuda.is_available()
    rank, local_rank, world_size = 0, 0, 1
    if shared:
        init_process_group(backend="nccl" if on_gpu else "gloo")
        rank, local_rank, world_size = (int(os.environ[name]) for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE"))
    device, precision, dtype = "cpu", nullcontext(), torch.float32
    if on_gpu:
        device, dtype = f"cuda:{local_rank}", torch.bfloat16 if torch.cuda.is_bf16_supported() else torch.float16
        torch.cuda.set_device(device)
        precision = torch.amp.autocast(device_type="cuda", dtype=dtype)
    torch.manual_seed(7 + rank)
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = True

    path = os.path.join(folder, "checkpoint.pt")
    saved = torch.load(path, map_location=device, weights_only=True) if os.path.exists(path) else None
    bare = LanguageModel(**(saved["shape"] if saved else SHAPE))
    bare.shorten(CONTEXT)
    optimizer = make_optimizer(bare.to(device), on_gpu)
    if saved:
        bare.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])
    scaler = torch.cuda.amp.GradScaler(enabled=dtype == torch.float16)
    model = torch.compile(bare)
    if shared:
        model = DistributedDataParallel(model, device_ids=[local_rank] if on_gpu else None)

    @torch.no_grad()
    def measure():
        model.eval()
        losses = torch.zeros(3)
        for trial in range(len(losses)):
            with precision:
                losses[trial] = model(*draw_batch(folder, device))[1].item()
        model.train()
        return losses.mean()

    for step in range(saved["step"] if saved else 0, last_step + 1):
        if rank == 0 and step % REPORT_EVERY == 0:  # alone, and through the wrapper
            loss = measure()
            print(f"step {step} loss {loss:.4f}")
            parts = {"model": bare.state_dict(), "optimizer": optimizer.state_dict()}
            torch.save({"step": step, "loss": loss, "shape": SHAPE | {"context": CONTEXT}, **parts}, path)
        for group in optimizer.param_groups:
            group["lr"] = 0.01 * min((step + 1) / 4, 1)
        for left in reversed(range(MICRO_BATCHES // world_size)):
            model.require_backward_grad_sync = not left
            with precision:
                loss = model(*draw_batch(folder, device))[1] / (MICRO_BATCHES // world_size)
            scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad(set_to_none=True)

    if rank == 0:
        print("sample", *bare.eval().go_on(torch.tensor([0], device=device)[None, ...], 9, top_k=1)[0].tolist())
    if shared:
        destroy_process_group()


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
