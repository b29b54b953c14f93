"""The workloads of attention and of the fused loss."""

import itertools

DECODED_TOKENS, DECODED_LAYERS = 32, 30
_MOST_TOKENS = 8 * DECODED_TOKENS


def _mask(framework, kind, batch, heads, length):
    api = framework.api
    if kind == "padding":
        return (api.arange(length) < api.linspace(length / 2, length, batch)[:, None])[:, None, None]
    return framework.random(1, heads, length, length).requires_grad_() if kind == "bias" else None


def both_ways(framework, backend, dtype, kind, batch, heads, length, width):
    """`kind` is "causal", "plain", "padding" or a learned "bias". The step returns the size of the gradients."""
    api, shape = framework.api, (4, batch, length, heads, width)
    *inputs, dy = (x.clone().transpose(1, 2) for x in framework.random(*shape).to(getattr(api, dtype)))
    mask = _mask(framework, kind, batch, heads, length)
    leaves = [x.requires_grad_() for x in inputs] + [mask] * (kind == "bias")
    backends = [getattr(api.nn.attention.SDPBackend, name) for name in dict.fromkeys([backend, "MATH"])]

    def step():
        with api.nn.attention.sdpa_kernel(backends):
            out = api.nn.functional.scaled_dot_product_attention(*inputs, mask, is_causal=kind == "causal")
        return api.autograd.grad(out, leaves, dy)[0][0, 0].float().norm().item()

    return step


def decoding(framework, dtype, heads, key_heads, length, width):
    """Each token has one more key than any before it, and its layers take their turns with the same cache."""
    api, kind = framework.api, getattr(framework.api, dtype)
    q, cache = (
        framework.random(*shape, width).to(kind) for shape in [(1, heads, 1), (2, 1, key_heads, length + _MOST_TOKENS)]
    )
    caches = iter([cache[..., : length + tokens, :].unbind() for tokens in range(_MOST_TOKENS)])

    def step():
        for k, v in itertools.islice(caches, DECODED_TOKENS):
            for _ in range(DECODED_LAYERS):
                out = api.nn.functional.scaled_dot_product_attention(q, k, v, enable_gqa=True)
        return out.float().norm().item()

    return step


def head_loss(framework, form, dtype, tokens, width, classes):
    """Forward and backward. The step returns the loss, and on our side the peak beyond inputs and their gradients."""
    api, kind, functional = framework.api, getattr(framework.api, dtype), framework.api.nn.functional
    x, weight = (
        (framework.random(rows, width) * size).to(kind).requires_grad_()
        for rows, size in ((tokens, 1), (classes, 0.02))
    )
    labels = api.arange(tokens) * 7 % classes

    def loss():
        if form == "fused":
            return functional.linear_cross_entropy(x, weight, labels)
        return functional.cross_entropy(functional.linear(x, weight), labels)

    def step():
        x.grad = weight.grad = None
        if framework.is_ours:
            api.cpu.reset_peak_memory_stats()
            expected = api.cpu.memory_allocated() + x.nbytes + weight.nbytes
        (value := loss()).backward()
        return value.item(), api.cpu.max_memory_allocated() - expected if framework.is_ours else None

    return step
