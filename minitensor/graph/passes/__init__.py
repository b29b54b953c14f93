"""Rewrites of a program. Each takes one and returns another that computes the same."""

from collections.abc import Callable, Iterable

from minitensor.graph.ir import Program
from minitensor.graph.passes.amp import cast_before_cutting, drop_round_trips, drop_widening
from minitensor.graph.passes.batch_norm_folding import fold_batch_norm
from minitensor.graph.passes.batch_norm_splitting import split_batch_norm
from minitensor.graph.passes.channels_last import keep_channels_last
from minitensor.graph.passes.cheap_recomputation import recompute_what_is_cheap
from minitensor.graph.passes.common_subexpressions import merge_common_subexpressions
from minitensor.graph.passes.constant_folding import fold_constants
from minitensor.graph.passes.dead_code import drop_dead_code
from minitensor.graph.passes.early_updates import update_early
from minitensor.graph.passes.epilogues import fuse_into_products, fuse_statistics
from minitensor.graph.passes.in_place import drop_whole_copies, undo_writes_in_place
from minitensor.graph.passes.inlining import fuse_joins, fuse_rows
from minitensor.graph.passes.joined_views import join_views
from minitensor.graph.passes.late_losses import delay_losses
from minitensor.graph.passes.linear_losses import fuse_linear_losses
from minitensor.graph.passes.merging import merge_into_kernels
from minitensor.graph.passes.packing import pack_weights
from minitensor.graph.passes.pointwise_fusion import fuse_pointwise
from minitensor.graph.passes.strides import choose_strides
from minitensor.graph.verify import Verifier

Pass = Callable[[Program], Program]


def pipeline(fuses: bool, folds: bool = True) -> list[Pass]:
    """A program whose weights change at every call has nothing to gain by `folds`."""
    tidying = [drop_dead_code, undo_writes_in_place, drop_round_trips, merge_common_subexpressions, drop_dead_code]
    if not fuses:
        return [*tidying, fold_constants, update_early]
    folding = [fold_batch_norm, drop_dead_code, fold_constants] if folds else []
    saving = [
        fuse_linear_losses,
        drop_dead_code,
        drop_whole_copies,
        keep_channels_last,
        cast_before_cutting,
        recompute_what_is_cheap,
        drop_dead_code,
        fuse_joins,
        join_views,
    ]
    fusing = [fuse_statistics, fuse_into_products, *[pack_weights] * folds]
    fusing += choose_strides, drop_widening, fuse_pointwise, fuse_rows
    merging = [split_batch_norm, drop_dead_code, delay_losses, merge_into_kernels]
    return [*tidying, *folding, *saving, *fusing, *merging, update_early]


def rewritten(
    program: Program, passes: Iterable[Pass], on_stage: Callable[[str, Program], object] = lambda name, program: None
) -> Program:
    """It is verified as it comes, and after each pass that changes it."""
    verify = Verifier()
    on_stage("tracing", verify(program, "tracing"))
    for rewrite in passes:
        if vars(new := rewrite(program)) != vars(program):
            program = verify(new, rewrite.__name__)
        on_stage(rewrite.__name__, program)
    return program
