"""The ONNX nodes that compute each model family's probabilities or regression predictions from its features."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from boscage.estimators.adaboost.estimators import AdaBoostClassifier, AdaBoostRegressor
from boscage.estimators.bagging.estimators import BaggingClassifier, BaggingRegressor
from boscage.estimators.boosting.estimators import GradientBoostingClassifier, GradientBoostingRegressor
from boscage.estimators.converted import ConvertedClassifier, ConvertedModel
from boscage.estimators.forests.cart_base import BaseCart
from boscage.estimators.meta.members import ConstantClassifier
from boscage.export.graph import GraphBuilder
from boscage.export.inputs import FeatureInput, append_derived_features, apply_input_transform
from boscage.export.tree_ensemble import add_tree_ensemble
from boscage.jit.structs import Floats

EXPORTABLE_CLASSES = (
    *(GradientBoostingClassifier, GradientBoostingRegressor, BaseCart, ConvertedModel),
    *(AdaBoostClassifier, AdaBoostRegressor, BaggingClassifier, BaggingRegressor),
)


class PredictionTensor(NamedTuple):
    """A float64 tensor of shape `(rows, n_columns)`."""

    tensor: str
    n_columns: int


def add_predictions(graph: GraphBuilder, model: Any, features: Sequence[FeatureInput]) -> PredictionTensor:
    """Return the probabilities of a classifier, or the predictions of a regressor."""
    match model:
        case GradientBoostingClassifier() | GradientBoostingRegressor():
            return _add_boosting(graph, model, append_derived_features(graph, features, model.derived_))
        case ConvertedModel():
            return _add_converted(graph, model, apply_input_transform(graph, features, model.recoding_, model.trees_))
        case BaseCart():
            trees = replace(model.trees_, values=model.trees_.values / model.trees_.n_trees)
            means = add_tree_ensemble(graph, trees, features, np.zeros(trees.n_outputs))
            return PredictionTensor(means, trees.n_outputs)
        case AdaBoostClassifier():
            votes = _add_adaboost_votes(graph, model, features)
            return PredictionTensor(graph.add_node("Softmax", votes), model.n_classes_)
        case AdaBoostRegressor():
            member_predictions = _add_adaboost_member_predictions(graph, model, features)
            return PredictionTensor(_add_weighted_median(graph, member_predictions, model.estimator_weights_), 1)
    return _add_bagging(graph, model, features)


def _add_boosting(graph: GraphBuilder, model: Any, features: Sequence[FeatureInput]) -> PredictionTensor:
    scores = add_tree_ensemble(graph, model.trees_, features, model.baseline_)
    n_outputs = model.trees_.n_outputs
    if isinstance(model, GradientBoostingClassifier):
        logits = graph.add_node("Mul", scores, [0.0, 1.0]) if n_outputs == 1 else scores
        return PredictionTensor(graph.add_node("Softmax", logits), max(n_outputs, 2))
    if model.quantiles_ is not None:  # sort the predictions so that they never cross, then restore the user's order
        sorted_scores = _add_inverse_link(graph, scores, "sorted", n_outputs)
        return PredictionTensor(graph.select_columns(sorted_scores, model.quantiles_.argsort().argsort()), n_outputs)
    return PredictionTensor(_add_inverse_link(graph, scores, model.link_, n_outputs), n_outputs)


def _add_converted(graph: GraphBuilder, model: ConvertedModel, features: Sequence[FeatureInput]) -> PredictionTensor:
    scale = model.slope_ / model.n_averaged_
    n_outputs = model.trees_.n_outputs
    scaled_trees = replace(model.trees_, values=model.trees_.values * scale)
    scores = add_tree_ensemble(graph, scaled_trees, features, model.baseline_ * scale)
    predictions = _add_inverse_link(graph, scores, model.link_, n_outputs)
    if not isinstance(model, ConvertedClassifier) or sum(map(len, model._get_classes_by_target())) == n_outputs:
        return PredictionTensor(predictions, n_outputs)
    # Each output is the probability of the second class of a binary target. Interleave them with their complements.
    both_classes = graph.add_node("Concat", graph.add_node("Sub", 1.0, predictions), predictions, axis=1)
    interleaved_columns = np.arange(2 * n_outputs).reshape(2, n_outputs).T.ravel()
    return PredictionTensor(graph.select_columns(both_classes, interleaved_columns), 2 * n_outputs)


def _add_inverse_link(graph: GraphBuilder, scores: str, link: str, n_outputs: int) -> str:
    match link:
        case "log":
            return graph.add_node("Exp", scores)
        case "logit":
            inverse_odds = graph.add_node("Exp", graph.add_node("Neg", scores))
            return graph.add_node("Div", 1.0, graph.add_node("Add", inverse_odds, 1.0))
        case "softmax":
            return graph.add_node("Softmax", scores)
        case "softplus":
            return graph.add_node("Log", graph.add_node("Add", graph.add_node("Exp", scores), 1.0))
        case "sorted":
            return graph.add_multi_output_node(2, "TopK", scores, [n_outputs], largest=0)[0]
        case "sqrt":
            return graph.add_node("Mul", scores, graph.add_node("Abs", scores))
        case "step":
            return graph.add_cast(graph.add_node("Greater", scores, 0.0), np.float64)
    return scores


def _add_adaboost_votes(graph: GraphBuilder, model: AdaBoostClassifier, features: Sequence[FeatureInput]) -> str:
    """Return the weighted votes for each class, up to a constant per row."""
    trees = model._voting_trees
    if trees is not None:
        # Softmax depends only on the differences, and float32 preserves more of their digits if the sums are centred.
        centred_values = trees.values - trees.values.mean(axis=1, keepdims=True)
        return add_tree_ensemble(graph, replace(trees, values=centred_values), features, np.zeros(model.n_classes_))
    votes = [
        _add_member_vote(graph, member, features, model.n_classes_, weight)
        for member, weight in zip(model.estimators_, model.estimator_weights_, strict=True)
    ]
    return graph.add_node("Sum", *votes)


def _add_member_vote(
    graph: GraphBuilder, member: Any, features: Sequence[FeatureInput], n_classes: int, weight: float = 1.0
) -> str:
    """Return `weight` times the one-hot encoding of the class that `member` predicts."""
    class_indices = graph.add_node("ArgMax", add_predictions(graph, member, features).tensor, axis=1, keepdims=0)
    return graph.add_node("Gather", weight * np.eye(n_classes)[member.classes_], class_indices)


def _add_adaboost_member_predictions(
    graph: GraphBuilder, model: AdaBoostRegressor, features: Sequence[FeatureInput]
) -> str:
    """Return a tensor with one column of predictions per member."""
    trees = model._trees
    if trees is None:
        columns = [add_predictions(graph, member, features).tensor for member in model.estimators_]
        return graph.add_node("Concat", *columns, axis=1)
    per_tree_outputs = replace(trees, n_outputs=trees.n_trees, first_outputs=np.arange(trees.n_trees, dtype=np.int32))
    return add_tree_ensemble(graph, per_tree_outputs, features, np.zeros(trees.n_trees))


def _add_weighted_median(graph: GraphBuilder, values: str, weights: Floats) -> str:
    """Return the weighted median of each row.

    It is the mean of the first sorted value at which the cumulative weight reaches half of the total, and the first at
    which it exceeds half.
    """
    sorted_values, sort_order = graph.add_multi_output_node(2, "TopK", values, [len(weights)], largest=0)
    cumulative_weights = graph.add_node("CumSum", graph.add_node("Gather", weights, sort_order), 1)
    half_weight = graph.add_node("Mul", graph.select_columns(cumulative_weights, [-1]), 0.5)
    medians = []
    for comparison in "Less", "LessOrEqual":
        is_before_median = graph.add_node(comparison, cumulative_weights, half_weight)
        median_indices = graph.add_node("ReduceSum", graph.add_cast(is_before_median, np.int64), [1])
        medians.append(graph.add_node("GatherElements", sorted_values, median_indices, axis=1))
    return graph.add_node("Mul", graph.add_node("Add", *medians), 0.5)


def _add_bagging(graph: GraphBuilder, model: Any, features: Sequence[FeatureInput]) -> PredictionTensor:
    """Return the mean of the members' predictions, with each classifier's columns mapped to the ensemble's classes."""
    member_predictions = []
    n_columns = model._get_class_count()
    for member, columns in zip(model.estimators_, model.estimators_features_, strict=True):
        member_features = [features[column] for column in columns]
        if isinstance(model, BaggingRegressor):
            predictions, n_columns = add_predictions(graph, member, member_features)
        elif isinstance(member, ConstantClassifier):
            column_shape = graph.add_node("Shape", graph.select_columns(features[0].tensor, [0]))  # (rows, 1)
            predictions = graph.add_node("Expand", np.eye(n_columns)[member.classes_], column_shape)
        elif model.voting == "hard":
            predictions = _add_member_vote(graph, member, member_features, n_columns)
        else:
            probabilities = add_predictions(graph, member, member_features).tensor
            predictions = graph.add_node("MatMul", probabilities, np.eye(n_columns)[member.classes_])
        member_predictions.append(predictions)
    total = graph.add_node("Sum", *member_predictions)
    return PredictionTensor(graph.add_node("Div", total, float(len(member_predictions))), n_columns)
