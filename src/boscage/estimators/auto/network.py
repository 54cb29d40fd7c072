"""Store a fitted scikit-learn model as dense layers of coefficients.

A saved ensemble therefore holds only arrays, and loads under any version of scikit-learn. A linear model is one layer.
A kernel model is one layer on the RBF kernel between the features and a set of *landmark* rows. A neural network has
ReLU activations between its layers.
"""

from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from boscage.data.schema import EncodedTable, Schema
from boscage.estimators.auto.candidate import count_outputs
from boscage.estimators.auto.column_access import iterate_table_chunks
from boscage.estimators.auto.preprocessing import ENCODING_CHUNK_ROWS, FeatureEncoder, SparseFeatureEncoder
from boscage.formats.serialization import SerializedFieldsMixin, register_serializable
from boscage.formats.type_checks import has_dtype_and_shape
from boscage.jit.structs import Floats, Floats2D
from boscage.objectives.links import LOG_LINK, REGRESSION_LINKS, compute_softmax

Layer = tuple[NDArray[Any], NDArray[Any]]  # float32 weights of shape (inputs, outputs), and biases

_MAX_LOG_PREDICTION = 50  # bounds the magnitude of the raw score under a log link
_MIN_KERNEL_EXPONENT = -30


@register_serializable("AutoNetwork")
@dataclass(frozen=True, eq=False)
class DenseNetwork(SerializedFieldsMixin):
    """A feed-forward network on the features of `encoder`.

    `link` is "logit", "log" or "identity". After the inverse link, a regression prediction is multiplied by `scale`,
    increased by `shift` and clipped to `bounds`.
    """

    encoder: FeatureEncoder | SparseFeatureEncoder
    link: str
    layers: list[Layer]
    landmarks: Floats2D | None = None
    scale: float = 1.0
    shift: float = 0.0
    bounds: tuple[float, float] = (0.0, 1.0)

    _serialized_fields: ClassVar[dict[str, str]] = {
        "inputs": "encoder",
        "link": "link",
        "layers": "layers",
        "landmarks": "landmarks",
        "scale": "scale",
        "shift": "shift",
        "bounds": "bounds",
    }

    def predict_encoded(self, X: EncodedTable, core_count: int) -> Floats:
        """Return probabilities or regression predictions, computed in float64 and in chunks of rows."""
        predictions = []
        for chunk in iterate_table_chunks(X.table, ENCODING_CHUNK_ROWS):
            features = self.encoder.transform(chunk, np.float64)
            predictions.append(self.apply_layers(self.apply_kernel(features)))
        return np.concatenate(predictions)

    def apply_kernel(self, features: NDArray[Any]) -> NDArray[Any]:
        """Return the first layer's input: the kernel with the landmarks, or `features` if there are no landmarks."""
        if self.landmarks is None:
            return features
        return compute_rbf_kernel(features, self.landmarks.astype(features.dtype))

    def apply_layers(self, activations: NDArray[Any]) -> Floats:
        """Return the predictions for the first layer's input."""
        for layer_index, (weights, biases) in enumerate(self.layers):
            if layer_index > 0:
                activations = np.maximum(activations, 0)
            activations = activations @ weights + biases
        raw_scores = activations.astype(np.float64)
        if self.link == "logit":
            return compute_softmax(raw_scores)
        if self.link == LOG_LINK.name:
            raw_scores = raw_scores.clip(-_MAX_LOG_PREDICTION, _MAX_LOG_PREDICTION)
        predictions = REGRESSION_LINKS[self.link].apply_inverse(raw_scores[:, 0])
        return (predictions * self.scale + self.shift).clip(*self.bounds)

    def validate_loaded_state(self, schema: Schema, n_classes: int) -> None:
        """Raise `ValueError` unless the network maps the columns of `schema` to finite predictions of `n_classes`."""
        n_columns = len(schema.columns)
        if not (isinstance(self.encoder, FeatureEncoder | SparseFeatureEncoder) and self.encoder.is_valid(n_columns)):
            raise ValueError(f"a member's inputs are not a valid encoding of the ensemble's {n_columns} columns")
        width = self.encoder.feature_count
        if self.landmarks is not None:
            if not (has_dtype_and_shape(self.landmarks, np.float64, None, width) and np.isfinite(self.landmarks).all()):
                raise ValueError(f"a member's landmarks must be a finite float64 matrix of width {width}")
            width = len(self.landmarks)
        for weights, biases in self.layers:
            if not (
                has_dtype_and_shape(weights, np.float32, width, len(biases))
                and has_dtype_and_shape(biases, np.float32, None)
                and np.isfinite(weights).all()
                and np.isfinite(biases).all()
            ):
                raise ValueError(
                    f"a member's layer must have finite float32 biases and weights of shape ({width}, {len(biases)})"
                )
            width = len(biases)
        valid_links = ("logit",) if n_classes else tuple(REGRESSION_LINKS)
        if self.link not in valid_links:
            raise ValueError(f"a member's link must be one of {valid_links}")
        if width != count_outputs(n_classes) or n_classes == 1:
            raise ValueError(f"a member has {width} outputs, which is invalid for n_classes={n_classes}")
        lower_bound, upper_bound = self.bounds
        if not (np.isfinite([self.scale, self.shift, lower_bound, upper_bound]).all() and lower_bound <= upper_bound):
            raise ValueError("a member's scale, shift and bounds must be finite, with the lower bound first")


def compute_rbf_kernel(rows: NDArray[Any], landmarks: NDArray[Any]) -> NDArray[Any]:
    """Return exp(-squared distance) for each row and landmark, in shape (rows, landmarks)."""
    exponents = 2 * rows @ landmarks.T
    exponents -= np.square(rows).sum(axis=1, keepdims=True) + np.square(landmarks).sum(axis=1)
    return np.exp(exponents.clip(_MIN_KERNEL_EXPONENT, 0))
