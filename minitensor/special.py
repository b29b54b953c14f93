"""Special functions, under the names of `torch.special`."""

from minitensor.ops.math.bessel import i0, i0e, i1, i1e
from minitensor.ops.math.bessel import i0 as modified_bessel_i0
from minitensor.ops.math.bessel import i1 as modified_bessel_i1
from minitensor.ops.math.gamma import digamma, polygamma, zeta
from minitensor.ops.math.gamma import digamma as psi
from minitensor.ops.math.gamma import lgamma as gammaln
from minitensor.ops.math.gamma import mvlgamma as multigammaln
from minitensor.ops.math.incomplete_gamma import igamma as gammainc
from minitensor.ops.math.incomplete_gamma import igammac as gammaincc
from minitensor.ops.math.special import (
    entr,
    erf,
    erfc,
    erfcx,
    erfinv,
    exp2,
    log_ndtr,
    logit,
    ndtr,
    ndtri,
    xlog1py,
    xlogy,
)
from minitensor.ops.math.statistics import logsumexp
from minitensor.ops.math.trigonometry import sinc
from minitensor.ops.math.unary import expm1, log1p, round
from minitensor.ops.math.unary import sigmoid as expit
from minitensor.ops.nn.softmax import log_softmax, softmax

__all__ = [
    "digamma",
    "entr",
    "erf",
    "erfc",
    "erfcx",
    "erfinv",
    "exp2",
    "expit",
    "expm1",
    "gammainc",
    "gammaincc",
    "gammaln",
    "i0",
    "i0e",
    "i1",
    "i1e",
    "log1p",
    "log_ndtr",
    "log_softmax",
    "logit",
    "logsumexp",
    "modified_bessel_i0",
    "modified_bessel_i1",
    "multigammaln",
    "ndtr",
    "ndtri",
    "polygamma",
    "psi",
    "round",
    "sinc",
    "softmax",
    "xlog1py",
    "xlogy",
    "zeta",
]
