"""Enforce the per-row `offset` and `exposure` of a model that was fitted with them."""

import copy
from collections.abc import Collection
from dataclasses import replace
from typing import Any

from boscage.data.schema import Schema
from boscage.estimators.capabilities import get_capabilities


def select_offset_arguments(required_names: Collection[str], offset: Any, exposure: Any) -> dict[str, Any]:
    """Return the arguments that are not None, by name. Raise ValueError if one of `required_names` is None."""
    arguments = {"offset": offset, "exposure": exposure}
    for name in required_names:
        if arguments[name] is None:
            raise ValueError(f"The model was fitted with an {name}, so it needs the {name} of these rows too.")
    return {name: values for name, values in arguments.items() if values is not None}


def record_offset_arguments(schema: Schema, names: Collection[str]) -> Schema:
    """Return `schema` with a provenance that lists `names`. An ensemble may share `schema`, so it is not modified."""
    if tuple(names) == schema.provenance.offset_arguments:
        return schema
    return replace(schema, provenance=replace(schema.provenance, offset_arguments=tuple(names)))


def copy_with_zero_offset(model: Any) -> Any:
    """Return `model`, or a shallow copy of it, that takes an omitted offset as 0 and an omitted exposure as 1."""
    if not get_capabilities(model).offset_arguments:
        return model
    model = copy.copy(model)
    model.schema_ = record_offset_arguments(model.schema_, ())
    return model
