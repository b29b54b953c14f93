"""The cases of `make gpu-bench`, the most wanted first."""

from benchmarks.gpu import launches, models, ops, steps
from benchmarks.gpu.runner import Case

_COMPILING_SECONDS = 400

# PyTorch's forms of a step. The lowest ratio of a model's rows is the one that counts.
_FORMS = {"eager": {}, "compiled": {"compiles": True}}

CASES = [
    Case("ceilings", ops.ceilings),
    *(Case(f"profile-{name}", launches.profile, step) for name, step in models.STEPS.items()),
    Case("gemm-square", ops.square_products),
    Case("gemm-gpt2", ops.gpt2_products),
    Case("attention", ops.attention, (0.0,)),
    *(
        Case(f"{name}-{form}", steps.in_graph, (*step, form, options), _COMPILING_SECONDS if options else 90)
        for name, step in models.STEPS.items()
        for form, options in _FORMS.items()
    ),
    *(Case(f"streaming-{dtype}", ops.streaming, (dtype,)) for dtype in ("float32", "bfloat16", "float16", "float64")),
    Case("fused-loss", ops.fused_loss),
    Case("one-query", ops.one_query),
    Case("few-rows", ops.few_rows),
    Case("attention-dropout", ops.attention, (0.1,)),
    Case("budget", steps.under_budgets, seconds=120),
    Case("whole-model-eager", steps.whole_model, (False,), 90),
    Case("whole-model-graph", steps.whole_model, (True,), 90),
    Case("eager-64", steps.eager, (64, "float16", 0.7)),
    Case("eager-1", steps.eager, (1, "float16", 1)),
    Case("eager-1-float32", steps.eager, (1, None, 1)),
]
