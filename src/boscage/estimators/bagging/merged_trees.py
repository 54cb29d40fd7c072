"""Express a bagging ensemble of Boscage tree models as one sum of trees.

For prediction, decision trees are merged into a single `TreeEnsemble`, so that each row is read and binned once for all
members. For SHAP values, the members become the components of an `AdditiveTreeModel`.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
from sklearn.base import ClassifierMixin

from boscage.data.indexing import IndexArray
from boscage.data.table import Table
from boscage.estimators.bagging.fitting import drop_identity_selection
from boscage.estimators.explain import AdditiveTreeModel, create_not_explainable_error, get_vote_trees
from boscage.estimators.forests.decision_tree import DecisionTreeClassifier, DecisionTreeRegressor
from boscage.estimators.meta.members import ConstantClassifier
from boscage.estimators.tree_base import TreeEstimator
from boscage.jit.structs import Bools, Ints
from boscage.trees.model import TreeEnsemble
from boscage.utils.offsets import compute_segment_ids

# Maps a model to the inputs of its last merge and the result. It is kept outside the model so that it is never pickled.
_merged_trees_cache: WeakKeyDictionary[Any, tuple[list[Any], TreeEnsemble | None]] = WeakKeyDictionary()


def get_merged_trees(model: Any) -> TreeEnsemble | None:
    """Return cached trees that sum the members' outputs, or None unless all members are Boscage decision trees."""
    members = model.estimators_
    tree_class = DecisionTreeClassifier if isinstance(model, ClassifierMixin) else DecisionTreeRegressor
    if model._input_container_type != "encoded" or any(type(member) is not tree_class for member in members):
        return None
    is_hard_voting = _is_hard_voting(model)
    merge_inputs = [is_hard_voting, *(member.trees_ for member in members)]  # users may prune `estimators_`
    entry = _merged_trees_cache.get(model)
    if entry is None or entry[0] != merge_inputs:
        entry = merge_inputs, _merge_member_trees(model, is_hard_voting)
        _merged_trees_cache[model] = entry
    return entry[1]


def find_non_additive_reason(model: Any) -> str | None:
    """Return why the mean of the members is not a sum of trees, as a clause that follows "because", or None."""
    for member in model.estimators_:
        if isinstance(member, ConstantClassifier):
            continue
        if model._input_container_type != "encoded" or not isinstance(member, TreeEstimator):
            return "its members are not Boscage's tree models"
        member_model = member._build_additive_model()
        if isinstance(model, ClassifierMixin):
            is_additive = member_model.is_probability_output
        else:
            is_additive = getattr(member, "link_", "identity") == "identity" and not member_model.keeps_output_axis
        if not is_additive or (_is_hard_voting(model) and member.trees_.n_trees > 1):
            return "its members transform their sums of trees before they are averaged"
    return None


def build_bagged_additive_model(model: Any) -> AdditiveTreeModel:
    """Return a classifier's `predict_proba`, or a regressor's `predict`, as a sum of trees.

    Raise `NotExplainableError` unless the output of every member is itself a sum of trees.
    """
    reason = find_non_additive_reason(model)
    if reason is not None:
        raise create_not_explainable_error(model, reason)
    is_classifier = isinstance(model, ClassifierMixin)
    is_hard_voting = _is_hard_voting(model)
    member_weight = 1 / len(model.estimators_)
    base_scores = np.zeros(model.n_classes_ if is_classifier else 1)
    components = []
    for member, columns in zip(model.estimators_, model.estimators_features_, strict=True):
        if isinstance(member, ConstantClassifier):
            base_scores[member.classes_] += member_weight
            continue
        member_model = member._build_additive_model()
        (component,) = member_model.components
        if not is_classifier:
            base_scores = base_scores + member_weight * member_model.base_scores
        selected_columns = drop_identity_selection(columns, model.n_features_in_)
        component = replace(
            component,
            trees=get_vote_trees(component.trees) if is_hard_voting else component.trees,
            source_columns=columns[component.source_columns],
            compute_features=partial(_compute_member_features, component.compute_features, selected_columns),
            scale=member_weight * component.scale,
            output_mapping=member.classes_.astype(np.int64) if is_classifier else None,
        )
        components.append(component)
    return AdditiveTreeModel(
        components, base_scores, keeps_output_axis=is_classifier, is_probability_output=is_classifier
    )


def _is_hard_voting(model: Any) -> bool:
    return isinstance(model, ClassifierMixin) and model.voting == "hard"


def _merge_member_trees(model: Any, is_hard_voting: bool) -> TreeEnsemble | None:
    """Concatenate the members' trees over the ensemble's columns and classes, or return None if one is incompatible."""
    is_categorical = model.schema_.categorical_mask
    member_trees = []
    for member, columns in zip(model.estimators_, model.estimators_features_, strict=True):
        trees = member.trees_
        if trees.n_trees != 1 or not np.array_equal(trees.categorical, is_categorical[columns]):
            return None
        if is_hard_voting:
            trees = get_vote_trees(trees)
        if drop_identity_selection(columns, len(is_categorical)) is not None:
            trees = _remap_features(trees, columns, is_categorical)
        if isinstance(model, ClassifierMixin):
            values = np.zeros((len(trees.values), model.n_classes_))
            values[:, member.classes_] = trees.values
            trees = replace(trees, values=values, n_outputs=model.n_classes_)
        member_trees.append(trees)
    return TreeEnsemble.concatenate_ensembles(member_trees)


def _remap_features(trees: TreeEnsemble, columns: Ints, is_categorical: Bools) -> TreeEnsemble:
    """Return `trees` with feature `i` renumbered to `columns[i]`, among `len(is_categorical)` features.

    A column that was drawn more than once gets the union of the thresholds of its copies.
    """
    # Pack (column, threshold rank) into one integer key, so that `np.unique` sorts and deduplicates the pairs.
    unique_thresholds, ranks = np.unique(trees.cuts, return_inverse=True)
    n_ranks = len(unique_thresholds)
    keys = columns[compute_segment_ids(trees.cut_starts)].astype(np.int64) * n_ranks + ranks
    keys, new_indices = np.unique(keys, return_inverse=True)
    offsets = np.searchsorted(keys, np.arange(len(is_categorical) + 1) * n_ranks)

    splits = trees.splits.copy()
    is_numeric_split = ~trees.categorical[splits["feature"]]
    features = splits["feature"][is_numeric_split]
    old_indices = trees.cut_starts[features] + splits["test"][is_numeric_split]
    splits["test"][is_numeric_split] = new_indices[old_indices] - offsets[columns[features]]
    splits["feature"] = columns[splits["feature"]]
    thresholds = unique_thresholds[keys % max(n_ranks, 1)]
    return replace(trees, categorical=is_categorical, cut_starts=offsets, cuts=thresholds, splits=splits)


def _compute_member_features(
    compute_features: Callable[[Table], Table], columns: IndexArray | None, table: Table
) -> Table:
    """Apply a member's `compute_features` to its `columns` of the ensemble's `table`. None selects all columns."""
    return compute_features(table if columns is None else table.select_subset(None, columns))
