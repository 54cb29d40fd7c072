"""A reader for scikit-learn's decision trees, forests and gradient boosting.

Histogram gradient boosting compares float64 values and has no public API for its trees. The other estimators round
their input to float32 first.
"""

import warnings
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
import sklearn
from sklearn import ensemble, tree
from sklearn.dummy import DummyClassifier, DummyRegressor

from boscage.formats.converters.intermediate import (
    ConversionError,
    ImportedModel,
    ImportedTree,
    Link,
    check_convertible,
    decode_bitset,
    widen_float32_thresholds,
)
from boscage.formats.converters.reference_columns import read_reference_columns
from boscage.jit.structs import Bools, Floats2D, Ints

_FOREST_CLASSES = (  # a decision tree is read as a forest of one tree
    *(tree.DecisionTreeClassifier, ensemble.RandomForestClassifier, ensemble.ExtraTreesClassifier),
    *(tree.DecisionTreeRegressor, ensemble.RandomForestRegressor, ensemble.ExtraTreesRegressor),
)
_BOOSTING_CLASSES = ensemble.GradientBoostingClassifier, ensemble.GradientBoostingRegressor
_HISTOGRAM_BOOSTING_CLASSES = ensemble.HistGradientBoostingClassifier, ensemble.HistGradientBoostingRegressor
SUPPORTED_CLASSES = (*_FOREST_CLASSES, *_BOOSTING_CLASSES, *_HISTOGRAM_BOOSTING_CLASSES)

_LINKS_AND_SLOPES: dict[str, tuple[Link, float]] = {  # by the name of scikit-learn's link class
    "IdentityLink": ("identity", 1),
    "LogLink": ("log", 1),
    "LogitLink": ("logit", 1),
    "HalfLogitLink": ("logit", 2),
    "MultinomialLogit": ("softmax", 1),
}
# The values of `Tree.split_kind` for categorical splits, which decision trees support since scikit-learn 1.10.
_BITSET_SPLIT = 1
_HASH_SPLIT = 2


@dataclass(frozen=True)
class _CategoryEncoding:
    """The categories that an estimator's internal ordinal encoder has learned, by column index."""

    categories: dict[int, list[Any]] = field(default_factory=dict)
    # The columns whose missing values were None, which the encoder made their last category.
    columns_with_none: set[int] = field(default_factory=set)

    @classmethod
    def from_estimator(cls, model: Any, transformer_name: str) -> Self:
        """Read the encoder that is named `transformer_name` in the preprocessor of `model`."""
        if getattr(model, "is_categorical_", None) is None:
            return cls()
        columns = np.flatnonzero(model.is_categorical_).tolist()
        encoder = model._preprocessor.named_transformers_[transformer_name]
        values_by_column = dict(zip(columns, encoder.categories_, strict=True))
        categories = {
            column: [value for value in values if value == value and value is not None]  # excludes NaN and None
            for column, values in values_by_column.items()
        }
        return cls(categories, {column for column, values in values_by_column.items() if values[-1] is None})

    def decode_sets(self, bitsets_by_node: dict[int, Any], features: Ints, missing_left: Bools) -> dict[int, Ints]:
        """Return the codes that go left at each node, where the code after the last category means unseen.

        Unseen categories take the direction of NaN. For `columns_with_none`, `missing_left` is then set in place to
        the direction of None.
        """
        category_sets = {}
        for node, bitset in bitsets_by_node.items():
            codes = decode_bitset(bitset)
            n_categories = len(self.categories[features[node]])
            left_codes = codes[codes < n_categories]
            category_sets[node] = np.append(left_codes, n_categories) if missing_left[node] else left_codes
            if features[node] in self.columns_with_none:
                missing_left[node] = n_categories in codes
        return category_sets


def read_estimator(model: Any, like: Any) -> ImportedModel:
    """Read a fitted instance of one of the `SUPPORTED_CLASSES`."""
    feature_names = model.feature_names_in_.tolist() if hasattr(model, "feature_names_in_") else None
    empty_model = ImportedModel(
        library="scikit-learn",
        n_columns=model.n_features_in_,
        feature_names=read_reference_columns(like, feature_names, model.n_features_in_).feature_names,
        classes=getattr(model, "classes_", None),
        trees=[],
        baseline=np.empty(0),
    )
    if isinstance(model, _BOOSTING_CLASSES):
        return _read_boosting(model, empty_model)
    try:
        if isinstance(model, _FOREST_CLASSES):
            return _read_forest(model, empty_model)
        return _read_histogram_boosting(model, empty_model)
    except (AttributeError, LookupError) as error:
        raise ConversionError(
            f"Cannot convert {type(model).__name__} from scikit-learn {sklearn.__version__}, which stores its trees in "
            f"a private format that Boscage does not support ({error}). Upgrade Boscage."
        ) from error


def _read_forest(model: Any, empty_model: ImportedModel) -> ImportedModel:
    """Complete `empty_model` from a forest or a single decision tree."""
    source_trees = [member.tree_ for member in getattr(model, "estimators_", [model])]
    # `Tree.value` has shape `(n_nodes, n_targets, max_n_classes)`, with padding for targets that have fewer classes.
    class_mask = np.arange(source_trees[0].max_n_classes) < source_trees[0].n_classes[:, None]
    encoding = _CategoryEncoding.from_estimator(model, "categorical")
    trees = [_read_tree(source_tree, source_tree.value[:, class_mask], encoding) for source_tree in source_trees]
    baseline = np.zeros(class_mask.sum())
    return replace(empty_model, trees=trees, categories=encoding.categories, baseline=baseline, n_averaged=len(trees))


def _read_tree(source_tree: Any, values: Floats2D, encoding: _CategoryEncoding, output_index: int = 0) -> ImportedTree:
    """Read a scikit-learn `Tree`, with `values` as the values of its nodes."""
    left_children = source_tree.children_left
    right_children = source_tree.children_right
    weights = source_tree.weighted_n_node_samples
    weighted_impurities = source_tree.impurity * weights
    missing_left = source_tree.missing_go_to_left != 0
    split_types = np.where(left_children < 0, 0, getattr(source_tree, "split_kind", 0))
    check_convertible(_HASH_SPLIT not in split_types, "the random splits of extra trees on categorical_features")
    bitset_nodes = np.flatnonzero(split_types == _BITSET_SPLIT).tolist()
    bitsets = {node: source_tree._left_cat_bitset[node] for node in bitset_nodes}
    category_sets = encoding.decode_sets(bitsets, source_tree.feature, missing_left)
    return ImportedTree(
        left_children=left_children,
        right_children=right_children,
        features=source_tree.feature,
        thresholds=widen_float32_thresholds(source_tree.threshold),
        missing_left=missing_left,
        gains=weighted_impurities - weighted_impurities[left_children] - weighted_impurities[right_children],
        weights=weights,
        values=values,
        category_sets=category_sets,
        first_output=output_index,
    )


def _read_boosting(model: Any, empty_model: ImportedModel) -> ImportedModel:
    """Complete `empty_model` from a `GradientBoostingClassifier` or `GradientBoostingRegressor`."""
    init = model.init_
    is_constant = type(init) in (DummyClassifier, DummyRegressor) and init.strategy != "stratified"
    check_convertible(is_constant or isinstance(init, str), f"boosting from init={init!r}, which is not a constant")
    # The baseline is private, so it is derived from one row's score after the first iteration.
    row = np.zeros((1, empty_model.n_columns), np.float32)
    learning_rate = model.learning_rate
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # `row` has no column names
        first_scores = next(getattr(model, "staged_decision_function", model.staged_predict)(row))
    baseline = np.ravel(first_scores) - [learning_rate * member.predict(row)[0] for member in model.estimators_[0]]
    trees = [
        _read_tree(member.tree_, learning_rate * member.tree_.value[:, 0], _CategoryEncoding(), output_index)
        for (_, output_index), member in np.ndenumerate(model.estimators_)
    ]
    imported = replace(empty_model, trees=trees, baseline=baseline)
    if imported.classes is None:
        return imported
    if len(baseline) > 1:
        return replace(imported, link="softmax")
    return replace(imported, link="logit", slope=2 if model.loss == "exponential" else 1, positive_at_zero=True)


def _read_histogram_boosting(model: Any, empty_model: ImportedModel) -> ImportedModel:
    """Complete `empty_model` from a `HistGradientBoostingClassifier` or `HistGradientBoostingRegressor`."""
    link_class_name = type(model._loss.link).__name__
    check_convertible(link_class_name in _LINKS_AND_SLOPES, f"a loss with the link function {link_class_name}")
    encoding = _CategoryEncoding.from_estimator(model, "encoder")
    # The trees index the output of the preprocessor, in which the categorical columns come first.
    is_numeric = [column not in encoding.categories for column in range(empty_model.n_columns)]
    columns_by_feature = np.argsort(is_numeric, kind="stable")
    trees = []
    for iteration_predictors in model._predictors:
        for output_index, predictor in enumerate(iteration_predictors):
            nodes = predictor.nodes
            features = columns_by_feature[nodes["feature_idx"]]
            missing_left = nodes["missing_go_to_left"] != 0
            categorical_nodes = np.flatnonzero(nodes["is_categorical"] & ~nodes["is_leaf"]).tolist()
            bitsets = {node: predictor.raw_left_cat_bitsets[nodes["bitset_idx"][node]] for node in categorical_nodes}
            category_sets = encoding.decode_sets(bitsets, features, missing_left)
            imported_tree = ImportedTree(
                left_children=np.where(nodes["is_leaf"], -1, nodes["left"].astype(np.int64)),
                right_children=nodes["right"].astype(np.int64),
                features=features,
                thresholds=nodes["num_threshold"],
                missing_left=missing_left,
                gains=nodes["gain"],
                weights=nodes["count"].astype(np.float64),
                values=nodes["value"][:, None],
                category_sets=category_sets,
                first_output=output_index,
            )
            trees.append(imported_tree)
    baseline = np.ravel(model._baseline_prediction).astype(float)
    link, slope = _LINKS_AND_SLOPES[link_class_name]
    return replace(empty_model, trees=trees, categories=encoding.categories, baseline=baseline, link=link, slope=slope)
