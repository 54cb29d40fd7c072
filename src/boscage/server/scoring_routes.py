"""The routes that describe the model, score rows and queue them for review."""

from dataclasses import asdict
from typing import Annotated, Any

import numpy as np
import polars as pl
from fastapi import APIRouter, Depends, Request
from numpy.typing import NDArray
from pydantic import BaseModel

from boscage.data.records import to_json_scalars
from boscage.data.values import read_array
from boscage.estimators.capabilities import ModelCapabilities, get_capabilities
from boscage.review.cascade_adapter import check_fitted_cascade
from boscage.review.input_table import NamedTable
from boscage.review.queue import ReviewQueue
from boscage.server.request_schema import (
    build_openapi_request_body,
    parse_number_fields,
    parse_request_body,
    parse_rows,
)

JsonLabel = bool | int | float | str | None

_PER_ROW_FIELD_SCHEMA = {"type": "array", "items": {"type": ["string", "integer"]}, "description": "One for each row."}
_NUMBER_FIELD_SCHEMA = _PER_ROW_FIELD_SCHEMA | {"items": {"type": "number"}}


class ColumnInfo(BaseModel):
    name: str | None
    kind: str


class ModelInfo(BaseModel):
    kind: str
    columns: list[ColumnInfo]


class RowPrediction(BaseModel):
    """A classifier's label and probabilities, or a regressor's value. With several outputs, each field is a list."""

    prediction: JsonLabel | list[JsonLabel]
    probabilities: dict[str, float] | list[dict[str, float]] | None = None


class RowDecision(BaseModel):
    """A cascade's decision: clear, review or flag."""

    decision: str
    stage: str
    score: float | None


class PredictionResponse(BaseModel):
    predictions: list[RowPrediction]


class DecisionResponse(BaseModel):
    predictions: list[RowDecision]


class EnqueueResponse(DecisionResponse):
    rows: int
    new_rows: int
    new_cases: int


async def _read_raw_body(request: Request) -> bytes:
    return await request.body()


RawBody = Annotated[bytes, Depends(_read_raw_body)]


def create_scoring_router(model: Any, queue: ReviewQueue | None) -> APIRouter:
    """Build /model, /predict and, with a `queue`, /queue. The handlers' docstrings appear in the API documentation."""
    router = APIRouter(tags=["Scoring"])
    schema = model.schema_
    capabilities = get_capabilities(model)
    is_cascade = capabilities.has_decisions
    # A converted model does not record which columns were boolean.
    booleans_as_numbers = capabilities.source_library is not None
    costly_columns = model.costly_columns_ if is_cascade else []

    @router.get("/model")
    def describe_model() -> ModelInfo:
        """Return the model's class and its input columns."""
        columns = [ColumnInfo(name=column.name, kind=column.kind) for column in schema.columns]
        return ModelInfo(kind=type(model).__name__, columns=columns)

    @router.post(
        "/predict",
        response_model=DecisionResponse if is_cascade else PredictionResponse,
        response_model_exclude_unset=True,
        openapi_extra=build_openapi_request_body(
            schema,
            booleans_as_numbers,
            costly_columns,
            **dict.fromkeys(capabilities.offset_arguments, _NUMBER_FIELD_SCHEMA),
        ),
    )
    def predict(body: RawBody) -> Any:
        """Score rows, in order. Nothing is stored."""
        request = parse_request_body(body, ["rows", *capabilities.offset_arguments])
        X = parse_rows(request["rows"], schema, booleans_as_numbers, costly_columns)
        if is_cascade:
            return {"predictions": _serialize_decisions(model.decide(X))}
        offset_arguments = parse_number_fields(request, capabilities.offset_arguments)
        return {"predictions": _predict_records(model, capabilities, X, offset_arguments)}

    if queue is None:
        return router

    check_fitted_cascade(model)
    group_column = schema.provenance.roles.group or "group"  # stored with each case, for a later recalibration
    requires_groups = model.summary().by_groups and group_column not in (schema.names or ())
    per_row_fields = ["ids", "groups"] if requires_groups else ["ids"]
    queue_request_body = build_openapi_request_body(
        schema, booleans_as_numbers, costly_columns, **dict.fromkeys(per_row_fields, _PER_ROW_FIELD_SCHEMA)
    )

    @router.post("/queue", response_model=EnqueueResponse, openapi_extra=queue_request_body)
    def decide_and_queue(body: RawBody) -> Any:
        """Decide rows, and queue those to review and the audit sample. Send every row, or the audit will be biased."""
        request = parse_request_body(body, ["rows", *per_row_fields])
        X = parse_rows(request["rows"], schema, booleans_as_numbers, costly_columns)
        ids = _parse_per_row_field(request, "ids")
        if requires_groups:
            groups = _parse_per_row_field(request, "groups")
            frame = X if isinstance(X, pl.DataFrame) else pl.from_numpy(X, NamedTable(X).column_names, orient="row")
            X = frame.with_columns(pl.Series(group_column, groups))
        decisions, result = queue.decide(model, X, ids, show=[group_column] if requires_groups else [])
        return {"predictions": _serialize_decisions(decisions), **asdict(result)}

    return router


def _parse_per_row_field(request: dict[str, Any], field_name: str) -> list[str]:
    """Return `request[field_name]` as strings. It must be a list of one string or integer per row."""
    values = request.get(field_name)
    if type(values) is not list or len(values) != len(request["rows"]) or not set(map(type, values)) <= {str, int}:
        raise ValueError(f'The body must have "{field_name}", a list with one string or integer for each row.')
    return list(map(str, values))


def _serialize_decisions(decisions: Any) -> list[dict[str, Any]]:
    table = NamedTable(decisions)
    return _build_records(**{name: table.read_json_values(name) for name in RowDecision.model_fields})


def _predict_records(
    model: Any, capabilities: ModelCapabilities, X: Any, offset_arguments: dict[str, Any]
) -> list[dict[str, Any]]:
    """Return the fields of `RowPrediction` for each row of `X`."""
    predictions = np.asarray(model.predict(X, **offset_arguments))
    if not capabilities.has_classes:
        return _build_records(prediction=predictions.tolist())
    labels = _serialize_labels(predictions) if predictions.ndim == 1 else list(map(_serialize_labels, predictions))
    if not capabilities.has_probabilities:
        return _build_records(prediction=labels)
    probabilities = model.predict_proba(X)
    if isinstance(probabilities, list):  # one array per target
        probabilities_by_target = map(_serialize_probabilities, model.classes_, probabilities)
        return _build_records(prediction=labels, probabilities=list(zip(*probabilities_by_target, strict=True)))
    return _build_records(prediction=labels, probabilities=_serialize_probabilities(model.classes_, probabilities))


def _serialize_labels(labels: NDArray[Any]) -> list[Any]:
    return to_json_scalars(read_array(np.asarray(labels), factorize=True))


def _serialize_probabilities(classes: NDArray[Any], probabilities: NDArray[Any]) -> list[dict[str, float]]:
    """Return one dict per row, keyed by class label. Boolean labels are spelled as in JSON."""
    keys = [str(label).lower() if isinstance(label, bool) else str(label) for label in _serialize_labels(classes)]
    return [dict(zip(keys, row, strict=True)) for row in probabilities.tolist()]


def _build_records(**columns: list[Any]) -> list[dict[str, Any]]:
    """Transpose equally long `columns` into one dict per row."""
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
