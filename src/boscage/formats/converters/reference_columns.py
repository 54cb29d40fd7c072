"""Read the column names and categories that a saved model lacks from `like`, a frame of training rows."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from narwhals.dependencies import is_pandas_dataframe

from boscage.data.frames import open_frame
from boscage.data.values import FactorizedValues
from boscage.formats.converters.intermediate import ConversionError

LIKE_HINT = "Pass the training rows as like= (or --like)"


class ReferenceColumns(NamedTuple):
    """The names and categories of a model's columns, as far as they are known."""

    feature_names: Sequence[str] | None
    categories: dict[int, list[Any]]  # for each categorical or text column, in the order that pandas would assign
    has_frame: bool = True  # false if `like` is None


def read_reference_columns(like: Any, feature_names: Sequence[str] | None, n_columns: int) -> ReferenceColumns:
    """Describe the columns of `like` that the model uses. A model without `feature_names` takes those of `like`.

    A name matches exactly, or with spaces replaced by underscores as LightGBM does, or else case-insensitively.
    """
    if like is None:
        return ReferenceColumns(feature_names, {}, has_frame=False)
    frame = open_frame(like)
    if frame is None:
        raise ConversionError(f"like must be a data frame; got {type(like).__name__}.")
    frame_indices = list(range(len(frame.columns)))
    if feature_names and frame.names:
        indices_by_name = {name.replace(" ", "_"): index for index, name in enumerate(frame.names)}
        indices_by_name |= {name: index for index, name in enumerate(frame.names)}
        indices_by_folded_name = {name.casefold(): index for name, index in indices_by_name.items()}
        missing_names = [name for name in feature_names if name.casefold() not in indices_by_folded_name]
        if missing_names:
            raise ConversionError(f"like has no column {missing_names[0]!r}, which the model was fitted on.")
        frame_indices = [indices_by_name.get(name, indices_by_folded_name[name.casefold()]) for name in feature_names]
        feature_names = [
            frame.names[indices_by_name[name]] if name in indices_by_name else name for name in feature_names
        ]
    if len(frame_indices) != n_columns:
        raise ConversionError(f"like has {len(frame_indices)} columns, but the model was fitted on {n_columns}.")
    categories = {}
    for column, frame_index in enumerate(frame_indices):
        values = frame.read_values(frame.columns[frame_index], False)
        if is_pandas_dataframe(like) and like.dtypes.iloc[frame_index] == "category":
            categories[column] = like.dtypes.iloc[frame_index].categories.tolist()
        elif isinstance(values, FactorizedValues) and (
            values.is_declared_categorical or values.get_kinds() == {"category"}
        ):
            categories[column] = sorted(set(values.unique_values) - {None})
    return ReferenceColumns(feature_names or frame.names, categories)
