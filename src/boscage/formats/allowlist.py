"""The foreign types that load without being listed in `trusted`, and the checks that make them safe to use.

skops trusts every scikit-learn estimator, but several of them pass stored indices and sizes directly to compiled code:
libsvm, nearest neighbours, k-means and gradient boosting. An estimator is therefore allowlisted only if it predicts
through NumPy, which checks its indices, or through decision trees, which `validate_foreign_indices` checks.
"""

from collections.abc import Iterable
from typing import Any

import numpy as np
import scipy.sparse

from boscage.data.table import SparseTable

_ESTIMATOR_PREFIXES = tuple(
    f"sklearn.{prefix}"
    for prefix in (
        *("calibration.", "compose.", "cross_decomposition.", "decomposition._pca.", "decomposition._truncated_svd."),
        *("discriminant_analysis.", "dummy.", "ensemble._bagging.", "ensemble._forest.", "ensemble._stacking."),
        *("ensemble._voting.", "ensemble._weight_boosting.", "feature_extraction.text.CountVectorizer"),
        *("feature_extraction.text.Tfidf", "feature_selection.", "frozen.", "impute._base.", "isotonic."),
        *("linear_model.", "model_selection.", "multiclass.", "multioutput.", "naive_bayes.", "neural_network."),
        *("pipeline.", "preprocessing.", "svm._classes.Linear", "tree._classes.", "_loss."),
    )
)
_SPLITTER_NAMES = (
    *("KFold", "GroupKFold", "StratifiedKFold", "StratifiedGroupKFold", "TimeSeriesSplit", "PredefinedSplit"),
    *("ShuffleSplit", "GroupShuffleSplit", "StratifiedShuffleSplit", "LeaveOneOut", "LeaveOneGroupOut"),
    *("LeavePOut", "LeavePGroupsOut"),
)
# Types that skops may report as untrusted. Each is safe only when it is built by the loader that it is listed under.
_SAFE_TYPES_BY_LOADER = {
    "ConstructorFromReduceNode": {"boscage.formats.foreign.Nested"},
    "DictNode": {"sklearn.utils._bunch.Bunch"},
    "DTypeNode": {"numpy.dtype"},
    "FunctionNode": {
        f"sklearn.feature_selection._univariate_selection.{name}" for name in ("f_classif", "f_regression")
    },
    "ObjectNode": {
        "sklearn.calibration._CalibratedClassifier",
        "sklearn.calibration._SigmoidCalibration",
        "sklearn.compose._column_transformer.make_column_selector",
        *(f"sklearn.model_selection._split.{name}" for name in _SPLITTER_NAMES),
        "sklearn.neural_network._stochastic_optimizers.AdamOptimizer",
        "sklearn.neural_network._stochastic_optimizers.SGDOptimizer",
    },
    "TreeNode": {"sklearn.tree._tree.Tree"},
}
_TREE_LEAF = -1  # the child index of a leaf in scikit-learn's `Tree`


def is_allowlisted(loader: str, type_name: str, is_trusted_by_skops: bool) -> bool:
    """Return whether `type_name` is safe to build with `loader`, the name of a skops node class."""
    if type_name in _SAFE_TYPES_BY_LOADER.get(loader, ()):
        return True
    is_loss = type_name.startswith("sklearn.linear_model._sgd_fast.") or loader == "LossNode"
    return is_trusted_by_skops and (
        is_loss or not type_name.startswith("sklearn.") or type_name.startswith(_ESTIMATOR_PREFIXES)
    )


def validate_foreign_indices(root: Any, already_validated: Iterable[Any]) -> None:
    """Raise `ValueError` if a tree or sparse matrix reachable from `root` would make compiled code read out of bounds.

    The traversal does not enter the objects in `already_validated`.
    """
    from sklearn.tree import BaseDecisionTree  # imported lazily, because scikit-learn takes a second to import

    visited = {id(item): item for item in already_validated}  # the references keep the ids from being reused
    pending = [root]
    while pending:
        item = pending.pop()
        if id(item) in visited or isinstance(item, type):
            continue
        visited[id(item)] = item
        attributes = dict(getattr(item, "__dict__", {})) if type(item).__name__ != "module" else {}
        if isinstance(item, BaseDecisionTree) and "tree_" in attributes:
            _validate_decision_tree(item)
            del attributes["tree_"]
        elif _is_sklearn_tree(item):
            raise ValueError("a scikit-learn Tree must be the tree_ of a decision tree, which validates its input")
        elif scipy.sparse.issparse(item):
            SparseTable.from_matrix(item)  # validates the indices
        elif isinstance(item, dict):
            pending.extend(item.values())
        elif isinstance(item, list | tuple | set):
            pending.extend(item)
        elif isinstance(item, np.ndarray) and item.dtype == object:
            pending.extend(np.asarray(item).flat)
        pending.extend(attributes.values())


def _is_sklearn_tree(item: Any) -> bool:
    return (type(item).__module__, type(item).__name__) == ("sklearn.tree._tree", "Tree")


def _validate_decision_tree(estimator: Any) -> None:
    """Raise `ValueError` unless every traversal of `estimator.tree_` stays within its nodes and the input's columns."""
    tree = estimator.tree_
    n_columns = estimator.n_features_in_
    if any(callable(getattr(type(estimator), name, None)) for name in vars(estimator)):
        raise ValueError("a scikit-learn tree has an instance attribute that shadows a method")
    if not (_is_sklearn_tree(tree) and type(n_columns) is int and 0 < tree.node_count == tree.capacity):
        raise ValueError("a scikit-learn tree must have an integer n_features_in_ and 0 < node_count == capacity")
    split_nodes = np.flatnonzero(tree.children_left != _TREE_LEAF)
    children = np.stack([tree.children_left[split_nodes], tree.children_right[split_nodes]])
    features = tree.feature[split_nodes]
    if not (
        np.array_equal(np.sort(children, axis=None), np.arange(1, tree.node_count))
        and (children > split_nodes).all()
        and ((features >= 0) & (features < n_columns)).all()
        # `max_depth` determines the size of the buffer in `decision_path`.
        and tree.compute_node_depths().max() - 1 <= tree.max_depth <= tree.node_count
    ):
        raise ValueError("a scikit-learn tree has a max_depth, child index or feature index out of range")
