"""What the tests of both devices' fused attention share."""

from typing import NamedTuple

import minitensor as flow
from minitensor.base.dtypes import finfo
from minitensor.nn.functional import scaled_dot_product_attention
from tests.support import assert_close, to_array


class Case(NamedTuple):
    queries: int
    keys: int
    is_causal: bool = False
    width: int = 64
    value_width: int = 0
    heads: int = 1
    key_heads: int = 0
    scale: float | None = None
    dropout_p: float = 0.0

    def inputs(self, dtype, batch=1):
        """q, k, v and the result's gradient."""
        heads, values = (self.heads, self.key_heads or self.heads), self.value_width or self.width
        shapes = [(heads[0], self.queries, self.width), (heads[1], self.keys, self.width)]
        shapes += [(heads[1], self.keys, values), (heads[0], self.queries, values)]
        return [flow.randn(batch, *shape).to(dtype) for shape in shapes]

    def step(self, q, k, v, dout, mask=None):
        """The result, and the three gradients. A mask that requires one adds a fourth."""
        leaves = [x.detach().requires_grad_() for x in (q, k, v)]
        flow.manual_seed(1)
        out = scaled_dot_product_attention(
            *leaves, mask, self.dropout_p, self.is_causal, scale=self.scale, enable_gqa=True
        )
        leaves += [mask] if mask is not None and mask.requires_grad else []
        return [out.detach(), *flow.autograd.grad(out, leaves, dout)]


def assert_agree(actual, expected, dtype):
    """Within a few roundings of each result's largest element."""
    for x, y in zip(actual, expected, strict=True):
        roundings = 16 if dtype == flow.float32 else 2
        assert_close(x.cpu().double(), to_array(y), 0, roundings * finfo(dtype).eps * max(y.abs().max().item(), 1))
