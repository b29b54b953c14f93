"""A small Llama whose inputs have a new length at every call, so that no plan could serve twice."""

import itertools

import torch
import transformers


def _llama(compiles):
    torch.manual_seed(0)
    sizes = {"hidden_size": 256, "intermediate_size": 768, "num_hidden_layers": 4, "num_attention_heads": 4}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=2000, **sizes))
    return model, torch.compile(model) if compiles else model


def training(framework, compiles):
    model, run = _llama(compiles)
    optimizer, lengths = torch.optim.AdamW(model.parameters(), 1e-5), itertools.count(16)

    def step():
        tokens = torch.randint(2000, (1, next(lengths)))
        optimizer.zero_grad()
        (loss := run(input_ids=tokens, labels=tokens, use_cache=False).loss).backward()
        optimizer.step()
        return loss.item()

    return step


def decoding(framework, compiles):
    """A step is one token, with a cache that grows."""
    model, run = _llama(compiles)
    cache = transformers.DynamicCache(config=model.eval().config)

    @torch.no_grad()
    def step():
        return run(input_ids=torch.randint(2000, (1, 1)), cache=cache).logits.norm().item()

    return step
