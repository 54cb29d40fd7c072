"""The CPU's loops over the functions of `derivatives`.

A gradient kernel is a task `(args, start, thread)` that processes up to `BLOCK_ROWS` rows from row `start`. Each is a
task of its own, so a fit compiles only the one that it uses.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from boscage.jit.decorators import inline, task
from boscage.jit.simd import select_max
from boscage.jit.structs import Floats, Floats2D, Int32s, Struct
from boscage.numerics.elementary import approximate_exp
from boscage.objectives.derivatives import (
    differentiate_huber_loss,
    differentiate_logistic_loss,
    differentiate_pinball_loss,
    differentiate_softmax_loss,
    differentiate_squared_error,
    differentiate_tweedie_loss,
)

BLOCK_ROWS = 256


class GradientKernelArgs(Struct):
    n_rows: int  # labelled rows; `scores` may have more
    targets: Floats  # y of a regression, otherwise empty
    class_indices: Int32s  # y of a classification, otherwise empty
    scores: Floats2D  # (n_outputs, rows)
    parameters: Floats  # `Objective.kernel_parameters`
    precomputed_gradients: Floats2D  # from `Objective.compute_gradients`, otherwise empty
    precomputed_hessians: Floats2D
    neg_gradients: Floats2D  # output: (thread_count, n_outputs * BLOCK_ROWS)
    hessians: Floats2D  # output: the same, plus one block of scratch space


@inline
def _get_block(args: GradientKernelArgs, output: int, start: int, thread: int) -> tuple[Floats, Floats, Floats]:
    """Return one output's scores in the block, and the buffers for their negative gradients and hessians."""
    rows = slice(start, min(start + BLOCK_ROWS, args.n_rows))
    offset = output * BLOCK_ROWS
    return args.scores[output, rows], args.neg_gradients[thread, offset:], args.hessians[thread, offset:]


@inline
def _process_block(
    args: GradientKernelArgs, targets: NDArray[Any], start: int, thread: int, differentiate: Any
) -> None:
    for output in range(len(args.scores)):
        scores, neg_gradients, hessians = _get_block(args, output, start, thread)
        parameter = args.parameters[output]
        for row in range(len(scores)):
            neg_gradients[row], hessians[row] = differentiate(targets[row], scores[row], parameter)


@task
def compute_squared_error_gradients(args: GradientKernelArgs, start: int, thread: int) -> None:
    _process_block(args, args.targets[start:], start, thread, differentiate_squared_error)


@task
def compute_pinball_gradients(args: GradientKernelArgs, start: int, thread: int) -> None:
    _process_block(args, args.targets[start:], start, thread, differentiate_pinball_loss)


@task
def compute_huber_gradients(args: GradientKernelArgs, start: int, thread: int) -> None:
    _process_block(args, args.targets[start:], start, thread, differentiate_huber_loss)


@task
def compute_tweedie_gradients(args: GradientKernelArgs, start: int, thread: int) -> None:
    _process_block(args, args.targets[start:], start, thread, differentiate_tweedie_loss)


@task
def compute_logistic_gradients(args: GradientKernelArgs, start: int, thread: int) -> None:
    _process_block(args, args.class_indices[start:], start, thread, differentiate_logistic_loss)


@task
def compute_softmax_gradients(args: GradientKernelArgs, start: int, thread: int) -> None:
    n_classes = len(args.scores)
    class_indices = args.class_indices[start:]
    # The last class's hessians are written last, so their buffer can hold the maxima until then.
    scores, _, max_scores = _get_block(args, n_classes - 1, start, thread)
    normalizers = args.hessians[thread, n_classes * BLOCK_ROWS :]
    for row in range(len(scores)):
        max_scores[row] = -np.inf
        normalizers[row] = 0.0
    for output in range(n_classes):
        scores, _, _ = _get_block(args, output, start, thread)
        for row in range(len(scores)):
            max_scores[row] = select_max(max_scores[row], scores[row]) + 0.0  # without + 0.0, a slow masked store
    for output in range(n_classes):
        scores, exponentials, _ = _get_block(args, output, start, thread)
        for row in range(len(scores)):
            exponentials[row] = approximate_exp(scores[row] - max_scores[row])
            normalizers[row] += exponentials[row]
    for row in range(len(scores)):
        normalizers[row] = 1 / normalizers[row]
    for output in range(n_classes):
        _, neg_gradients, hessians = _get_block(args, output, start, thread)
        for row in range(len(scores)):
            probability = neg_gradients[row] * normalizers[row]  # the buffer still holds the exponentials
            is_true_class = class_indices[row] == output
            neg_gradients[row], hessians[row] = differentiate_softmax_loss(is_true_class, probability, n_classes)


@task
def copy_precomputed_gradients(args: GradientKernelArgs, start: int, thread: int) -> None:
    for output in range(len(args.scores)):
        scores, neg_gradients, hessians = _get_block(args, output, start, thread)
        for row in range(len(scores)):
            neg_gradients[row] = -args.precomputed_gradients[output, start + row]
            hessians[row] = args.precomputed_hessians[output, start + row]
