"""Fit a linear model of the members' scores, with one coefficient per member and one intercept per class.

For classification, a score is a clipped log-probability, so that the binary model is a logistic regression on log-odds
and more classes add no coefficients. For regression, a score is a prediction in units of the residual noise, and the
model is least squares. Scores have shape (members, classes, rows), where regression counts as one class. The parameter
vector holds the coefficients followed by the intercepts.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from boscage.jit.structs import Floats, Floats2D, Ints

_CLIP_CANDIDATES = np.logspace(-2, -8, 7)  # in descending order
_COEFFICIENT_PENALTY = 10.0  # L2 penalty, in nats, on a coefficient's distance from 1 / members
_MAX_NEWTON_STEPS = 50
_LOSS_TOLERANCE = 0.05  # in nats, summed over all rows
_MIN_PROBABILITY = 1e-300  # keeps the log loss finite


def select_probability_clip(probabilities: Floats2D, class_codes: NDArray[Any], weights: Floats) -> float:
    """Return the lower bound for `probabilities`, of shape (classes, rows), that minimizes their log loss.

    The bound depends on the member: a forest's 0 means "below 1%", whereas a booster's 1e-6 may be calibrated.
    """
    n_rows = len(class_codes)
    true_class_probabilities = probabilities[class_codes, np.arange(n_rows)]
    mispredicted_rows = np.flatnonzero(true_class_probabilities < _CLIP_CANDIDATES[0])
    small_indices = np.flatnonzero(probabilities < _CLIP_CANDIDATES[0])
    small_probabilities = probabilities.take(small_indices)
    small_weights = weights[small_indices % n_rows]

    def compute_loss(clip: float) -> float:
        """Add a pseudo-count of half a mispredicted row, because observing none does not rule them out."""
        normalization_loss = (np.maximum(small_probabilities, clip) * small_weights).sum()
        log_probabilities = np.log(np.maximum(true_class_probabilities[mispredicted_rows], clip))
        return normalization_loss - (log_probabilities * weights[mispredicted_rows]).sum() - np.log(clip) / 2

    return float(min(_CLIP_CANDIDATES, key=compute_loss))


def predict_linear_blender(scores: Floats, parameters: Floats) -> Floats2D:
    """Return probabilities of shape (classes, rows), or regression predictions of shape (1, rows)."""
    n_members = len(scores)
    outputs = np.einsum("m,mkn->kn", parameters[:n_members], scores) + parameters[n_members:, None]
    if len(outputs) > 1:  # softmax, in place
        outputs -= outputs.max(axis=0)
        np.exp(outputs, out=outputs)
        outputs /= outputs.sum(axis=0)
    return outputs


def fit_linear_blender(
    scores: Floats, targets: NDArray[Any], weights: Floats, fold_rows: list[Ints]
) -> tuple[Floats, Floats2D]:
    """Fit the model by Newton's method with step halving, and return its parameters and out-of-fold predictions.

    `fold_rows` partitions the rows. The predictions for each fold approximate those of a fit on the other folds.
    """
    n_members, n_outputs = scores.shape[:2]
    folds = [_FoldObjective(scores.take(rows, axis=2), targets[rows], weights[rows]) for rows in fold_rows]
    prior = np.r_[np.full(n_members, 1 / n_members), np.zeros(n_outputs)]
    penalty = np.r_[np.full(n_members, _COEFFICIENT_PENALTY), np.ones(n_outputs)]
    parameters = prior
    proposal = prior
    best_loss = np.inf
    for _ in range(_MAX_NEWTON_STEPS):
        losses, gradients, hessians = zip(*(fold.compute_derivatives(proposal) for fold in folds), strict=True)
        loss = sum(losses) + (penalty * (proposal - prior) ** 2).sum() / 2
        if loss > best_loss:
            proposal = (parameters + proposal) / 2
            continue
        parameters = proposal
        best_loss = loss
        fold_gradients = gradients
        fold_hessians = hessians
        gradient = sum(gradients) + penalty * (parameters - prior)
        hessian = sum(hessians) + np.diag(penalty)
        proposal = parameters - _solve_newton_system(hessian, gradient)
        if gradient @ (parameters - proposal) < 2 * _LOSS_TOLERANCE:  # the squared Newton decrement
            break

    # One Newton step without a fold's gradient and hessian approximates a fit without its rows.
    out_of_fold = np.empty(scores.shape[1:])
    for rows, fold, fold_gradient, fold_hessian in zip(fold_rows, folds, fold_gradients, fold_hessians, strict=True):
        step = _solve_newton_system(hessian - fold_hessian, gradient - fold_gradient)
        out_of_fold[:, rows] = predict_linear_blender(fold.scores, parameters - step)
    return parameters, out_of_fold


def _solve_newton_system(hessian: Floats2D, gradient: Floats) -> Floats:
    """Solve `hessian @ step = gradient` by diagonally scaled least squares.

    The hessian can be numerically singular despite the penalty, if the members are similar and nearly exact.
    """
    scales = 1 / np.sqrt(np.maximum(np.diag(hessian), 1))
    return np.linalg.lstsq(hessian * scales * scales[:, None], gradient * scales)[0] * scales


@dataclass(frozen=True)
class _FoldObjective:
    """The unpenalized weighted loss on the rows of one fold."""

    scores: Floats
    targets: NDArray[Any]
    weights: Floats

    def compute_derivatives(self, parameters: Floats) -> tuple[float, Floats, Floats2D]:
        """Return the loss, its gradient and its hessian at `parameters`."""
        scores = self.scores
        outputs = predict_linear_blender(scores, parameters)
        if len(outputs) == 1:
            curvatures = self.weights[None]
            residuals = (outputs - self.targets) * self.weights
            loss = residuals[0] @ (outputs[0] - self.targets) / 2
            intercept_hessian = np.diag(curvatures.sum(axis=1))
        else:
            n_rows = len(self.targets)
            true_class_indices = self.targets * np.intp(n_rows) + np.arange(n_rows)  # into the flattened outputs
            scores = scores - np.einsum("mkn,kn->mn", scores, outputs)[:, None]  # center on the expected score
            curvatures = outputs * self.weights
            residuals = curvatures.copy()
            residuals.reshape(-1)[true_class_indices] -= self.weights
            loss = -np.log(np.maximum(outputs.take(true_class_indices), _MIN_PROBABILITY)) @ self.weights
            intercept_hessian = np.diag(curvatures.sum(axis=1)) - curvatures @ outputs.T
        weighted_scores = scores * curvatures
        flat_scores = scores.reshape(len(scores), -1)
        coefficient_hessian = weighted_scores.reshape(flat_scores.shape) @ flat_scores.T
        cross_hessian = weighted_scores.sum(axis=2)
        hessian = np.block([[coefficient_hessian, cross_hessian], [cross_hessian.T, intercept_hessian]])
        return loss, np.r_[flat_scores @ residuals.ravel(), residuals.sum(axis=1)], hessian
