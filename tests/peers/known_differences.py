"""Where PyTorch's operator samples give another outcome here, and why."""

import re

# Random or uninitialised results, of which only the shape and the dtype are compared.
UNPREDICTABLE = re.compile(
    r"(new_)?empty.*|rand.*|.*dropout.*|.*rrelu|bernoulli|multinomial|normal|uniform|exponential|geometric|log_normal"
    r"|cauchy|resize_|resize_as_|(svd|pca)_lowrank|.*multi_head_attention_forward"
)

# A pattern for the names of ops, one for the line that describes the difference, and the reason.
KNOWN = [
    (
        "topk|kthvalue|sort|mode|(nan)?median",
        "^value 1",
        "Of equals, the first comes first. PyTorch promises no order.",
    ),
    (
        "cholesky_(solve|inverse)",
        r"^gradient \d: \[0\. ",
        "The triangle of the factor that is not read has no gradient.",
    ),
    (r"linalg\.norm", r"^gradient 0: \[0\. ", "At a matrix of zeros, any small gradient is right for these norms."),
    (
        r"logcumsumexp|linalg\.(householder_product|lstsq)",
        r"^gradient 0: \[ ?(-?\d\.\d\d).*not \[ ?\1",
        "PyTorch's gradient loses digits in float32, and ours is found in float64.",
    ),
    ("argsort", "^value 0", "The sort is always stable, which PyTorch's is only on request."),
    (".*conv_transpose3d", r"^(value|gradient) 0: \[-?0\.", "Large terms cancel, and leave their rounding."),
    (r"nn\.functional\.layer_norm", r"^gradient 1: \[0\.\]", "Over one element it is zero, less PyTorch's rounding."),
    (".*_attention", r"^gradient 0: \[-?(0\.000\d+|\S+e-0\d)\]", "Large terms cancel, and leave their rounding."),
    ("as_strided", "^value 0|reaches outside", "The sample reaches into its base, which is not copied across."),
    (r"nn\.functional\.batch_norm", r"got \[0\]", "An input needs a channel dimension, even when it is empty."),
]
