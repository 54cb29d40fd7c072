"""`to_onnx`, which exports a tree model as an ONNX graph that reproduces `predict` and `predict_proba`.

The other modules of this package import the optional `onnx` package, so they are imported when `to_onnx` is called.
"""

from __future__ import annotations

from collections.abc import Collection
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
from numpy.typing import NDArray

from boscage.estimators.boosting.estimators import GradientBoostingRegressor
from boscage.estimators.capabilities import get_capabilities
from boscage.estimators.converted import ConvertedClassifier
from boscage.estimators.meta.members import MetaEstimator
from boscage.formats.category_pruning import prune_categories
from boscage.formats.serialization import is_serializable
from boscage.objectives.links import LOG_LINK
from boscage.utils.optional_dependencies import require_extra

if TYPE_CHECKING:
    from onnx import ModelProto

    from boscage.export.graph import GraphBuilder

_LABEL_DTYPES = {"b": np.bool_, "i": np.int64, "u": np.uint64, "f": np.float64, "U": object}  # by `dtype.kind`


def to_onnx(model: Any, *, inputs: Literal["auto", "matrix", "columns"] = "auto") -> ModelProto:
    """Export a fitted booster, decision tree, forest or converted model, or AdaBoost or bagging of those, to ONNX.

    With `inputs="matrix"` the graph takes one float32 matrix, `X`. With "columns" it takes an input of shape (rows, 1)
    for each column, under the column's name: strings for text and float64 for the rest, with dates as seconds since
    1970. "auto" selects "matrix" for a model fitted on a numeric array, and "columns" otherwise.

    A classifier's outputs are `label` and `probabilities`, and a regressor's is `prediction`. A booster that was
    fitted with an `offset` or an `exposure` has a further float64 input of that name.
    """
    require_extra("onnx", "Exporting to ONNX")
    from boscage.export.inputs import create_input_graph
    from boscage.export.outputs import add_predictions

    _check_exportable(model)
    model = prune_categories(model)
    schema = model._require_fitted_schema()
    if inputs not in ("auto", "matrix", "columns"):
        raise ValueError(f"inputs must be 'auto', 'matrix' or 'columns'; got {inputs!r}.")
    non_numeric_columns = [
        index for index, column in enumerate(schema.columns) if column.is_text or column.kind == "datetime"
    ]
    if non_numeric_columns and inputs == "matrix":
        name = schema.columns[non_numeric_columns[0]].name or non_numeric_columns[0]
        raise ValueError(
            f"Column {name!r} holds text or dates, which the float32 matrix of inputs='matrix' cannot represent. "
            "Use inputs='columns'."
        )
    uses_matrix_input = not (schema.names or non_numeric_columns) if inputs == "auto" else inputs == "matrix"
    graph, features = create_input_graph(schema, uses_matrix_input)
    predictions, n_outputs = add_predictions(graph, model, features)
    capabilities = get_capabilities(model)
    for argument in capabilities.offset_arguments:
        predictions = _add_offset_input(graph, predictions, argument, model.link_ == LOG_LINK.name, schema.names or ())
    if capabilities.has_classes:
        is_positive_at_zero = isinstance(model, ConvertedClassifier) and model.positive_at_zero_
        _add_classifier_outputs(graph, predictions, list(capabilities.classes_by_target), is_positive_at_zero)
    elif n_outputs > 1 or (isinstance(model, GradientBoostingRegressor) and model.quantiles_ is not None):
        graph.add_output("prediction", graph.add_cast(predictions, np.float32), np.float32, n_outputs)
    else:
        flat_predictions = graph.add_node("Squeeze", predictions, [1])
        graph.add_output("prediction", graph.add_cast(flat_predictions, np.float32), np.float32)
    return graph.build_model(type(model).__name__)


def _check_exportable(model: Any) -> None:
    """Raise `TypeError` if the class of `model` or of its members is unsupported, and `NotFittedError` if unfitted."""
    from boscage.export.outputs import EXPORTABLE_CLASSES

    class_name = type(model).__name__
    if not (is_serializable(model) and isinstance(model, EXPORTABLE_CLASSES)):
        raise TypeError(
            f"Cannot export {class_name} to ONNX. model must be a Boscage booster, decision tree or forest, AdaBoost "
            "or bagging of those, or a result of boscage.convert."
        )
    model._require_fitted_schema()
    if isinstance(model, MetaEstimator):
        base_estimator = model.estimator_
        if model._input_container_type != "encoded" or not isinstance(base_estimator, EXPORTABLE_CLASSES):
            raise TypeError(
                f"Cannot export {class_name} of {type(base_estimator).__name__} to ONNX. "
                "Its members must be Boscage decision trees, forests or boosters."
            )


def _add_offset_input(
    graph: GraphBuilder, predictions: str, argument: str, has_log_link: bool, column_names: Collection[str]
) -> str:
    """Declare an input for `argument`, which is "offset" or "exposure", and return `predictions` adjusted by it."""
    input_name = argument
    while input_name in column_names:
        input_name += "_"
    values = graph.add_input(input_name, np.float64, 1)
    if not has_log_link:
        return graph.add_node("Add", predictions, values)
    return graph.add_node("Mul", predictions, graph.add_node("Exp", values) if argument == "offset" else values)


def _add_classifier_outputs(
    graph: GraphBuilder, probabilities: str, classes_by_target: list[NDArray[Any]], selects_last_on_tie: bool
) -> None:
    """Declare the label and probability outputs. `probabilities` has a column for each class of each target."""
    all_labels = _convert_labels(np.concatenate(classes_by_target))
    is_multi_target = len(classes_by_target) > 1
    label_indices = []
    probability_outputs = []
    offset = 0
    for target, classes in enumerate(classes_by_target):
        output_name = "probabilities"
        target_probabilities = probabilities
        if is_multi_target:
            output_name = f"probabilities_{target}"
            target_probabilities = graph.select_columns(probabilities, range(offset, offset + len(classes)))
        class_indices = graph.add_node(
            "ArgMax",
            target_probabilities,
            axis=1,
            keepdims=int(is_multi_target),
            select_last_index=int(selects_last_on_tie),
        )
        label_indices.append(graph.add_node("Add", class_indices, offset))
        probability_outputs.append((output_name, target_probabilities, len(classes)))
        offset += len(classes)
    labels = graph.add_node("Gather", all_labels, graph.add_node("Concat", *label_indices, axis=-1))
    row_shape = [len(classes_by_target)] if is_multi_target else []
    graph.add_output("label", labels, all_labels.dtype, *row_shape)
    for output_name, tensor, n_classes in probability_outputs:
        graph.add_output(output_name, graph.add_cast(tensor, np.float32), np.float32, n_classes)


def _convert_labels(classes: NDArray[Any]) -> NDArray[Any]:
    """Return `classes` in a dtype that ONNX supports."""
    labels = np.array(classes.tolist()) if classes.dtype.kind in "OT" else classes
    if labels.dtype.kind not in _LABEL_DTYPES:
        raise TypeError(f"Cannot export classes such as {classes[0]!r} to ONNX. Fit on numbers, booleans or strings.")
    return labels.astype(_LABEL_DTYPES[labels.dtype.kind])
