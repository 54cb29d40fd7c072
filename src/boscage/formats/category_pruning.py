"""Remove the categories that a model does not use, before it is written to a file.

A schema lists every value of a text column, even if that is a column of e-mail addresses that no tree splits on. A
category that a model treats exactly like an unseen one can be removed without changing any prediction.

The members of an ensemble share encoded tables, so columns with equal categories are pruned identically throughout a
model: they keep every category that any member uses.
"""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple, Self, TypeAlias, TypeVar

import numpy as np

from boscage.data.schema import Column, Schema
from boscage.data.values import Category
from boscage.formats.serialization import is_fitted_serializable
from boscage.jit.structs import Bools, Ints
from boscage.trees.model import TreeEnsemble

ModelT = TypeVar("ModelT")
UsedCodes: TypeAlias = Iterable[tuple[Column, Ints | slice]]

ALL_CODES = slice(None)

_SCALAR_TYPES = frozenset({type(None), bool, int, float, str})
# A used column with this many categories or fewer keeps them all: a split names only one of its two sides.
_MAX_UNPRUNED_CATEGORIES = 16
# In lower case. The file readers and ONNX graphs read these strings as missing values unless they are categories.
_MISSING_MARKERS = frozenset({"", "na", "n/a", "#n/a", "<na>", "nan", "none", "null"})


class CodeMap(NamedTuple):
    """The correspondence of the codes of a pruned column. Both arrays end with the codes for unseen and for missing."""

    categories: tuple[Category, ...]  # that remain
    old_codes: Ints  # by new code
    new_codes: Ints  # by old code. A removed category has the code for unseen categories.


class CategoryReader:
    """A serializable object whose state refers to category codes. Its trees and its members are handled separately.

    `schema` is its own `schema_` or, if it has none, that of the model that contains it.
    """

    def _find_used_codes(self, schema: Schema) -> UsedCodes:
        """Yield columns, each with the codes that this object distinguishes from an unseen category."""
        raise NotImplementedError

    def _replace_codes(self, code_maps: dict[int, CodeMap]) -> Self:
        """Return a shallow copy that uses the new codes. `code_maps` has an item for each pruned column's index."""
        return self


def prune_categories(model: ModelT) -> ModelT:
    """Return a model with the same predictions as `model`, and without its unused categories. `model` is unchanged."""
    pruner = _CategoryPruner()
    pruner.mark_used_codes(model, None)
    return pruner.rebuild(model, None) if pruner.compute_code_maps() else model


def iterate_categorical_columns(schema: Schema) -> Iterator[tuple[int, Column]]:
    return ((index, schema.columns[index]) for index in np.flatnonzero(schema.categorical_mask).tolist())


class _CategoryPruner:
    """The used codes of all columns of one model, and the code maps that follow from them."""

    def __init__(self) -> None:
        self._visited: dict[tuple[int, int], Any] = {}  # guards against circular references
        self._used_masks: dict[tuple[Category, ...], Bools] = {}
        # Hashing a long tuple is slow, so each is looked up once. The reference keeps the id from being reused.
        self._masks_by_id: dict[int, tuple[Bools, tuple[Category, ...]]] = {}
        self._code_maps: dict[int, CodeMap] = {}  # by the id of a mask
        self._pruned_schemas: dict[int, Schema] = {}  # by the id of the original, so that a shared one stays shared

    def mark_used_codes(self, value: Any, schema: Any) -> None:
        """Mark the codes that `value` and its contents use. `schema` is that of the model that contains `value`."""
        if type(value) in _SCALAR_TYPES or (id(value), id(schema)) in self._visited:
            return
        self._visited[id(value), id(schema)] = value  # the reference keeps the id from being reused
        used_codes: UsedCodes = ()
        match value:
            case TreeEnsemble() if schema:
                columns = dict(iterate_categorical_columns(schema))
                codes_by_feature = value.find_category_codes() if columns else {}
                used_codes = [(columns[index], codes) for index, codes in codes_by_feature.items() if index in columns]
            case list() | tuple() | dict():
                for item in value.values() if isinstance(value, dict) else value:
                    self.mark_used_codes(item, schema)
            case _ if is_fitted_serializable(value):
                schema = getattr(value, "schema_", schema)
                self.mark_used_codes(value._to_state(), schema)
                if isinstance(value, CategoryReader):
                    used_codes = value._find_used_codes(schema)
                    for _, column in iterate_categorical_columns(schema):
                        self._get_used_mask(column)  # makes the column a candidate, even if no code is used
        for column, codes in used_codes:
            self._get_used_mask(column)[codes] = True

    def compute_code_maps(self) -> bool:
        """Compute the code map of each column that has unused categories, and return whether there is any."""
        for categories, used_mask in self._used_masks.items():
            if code_map := _create_code_map(categories, used_mask[: len(categories)]):
                self._code_maps[id(used_mask)] = code_map
        return bool(self._code_maps)

    def rebuild(self, value: Any, schema: Any) -> Any:
        """Return a copy of `value` with the new categories and codes. Each model is validated as if it were loaded."""
        match value:
            case Schema():
                if id(value) not in self._pruned_schemas:
                    self._pruned_schemas[id(value)] = _prune_schema(value, self._get_code_maps(value))
                return self._pruned_schemas[id(value)]
            case TreeEnsemble() if schema:
                code_maps = self._get_code_maps(schema)
                return value.replace_category_codes({index: item.new_codes for index, item in code_maps.items()})
            case list() | tuple():
                items = [self.rebuild(item, schema) for item in value]
                return items if isinstance(value, list) else tuple(items)
            case dict():
                return {key: self.rebuild(item, schema) for key, item in value.items()}
            case _ if is_fitted_serializable(value):
                schema = getattr(value, "schema_", schema)
                if isinstance(value, CategoryReader):
                    value = value._replace_codes(self._get_code_maps(schema))
                return value._from_state(self.rebuild(value._to_state(), schema))
        return value

    def _get_used_mask(self, column: Column) -> Bools:
        categories = column.categories
        if id(categories) not in self._masks_by_id:
            used_mask = self._used_masks.setdefault(categories, np.zeros(len(categories) + 2, bool))
            self._masks_by_id[id(categories)] = used_mask, categories
        return self._masks_by_id[id(categories)][0]

    def _get_code_maps(self, schema: Schema) -> dict[int, CodeMap]:
        mask_ids = {index: id(self._get_used_mask(column)) for index, column in iterate_categorical_columns(schema)}
        return {index: self._code_maps[mask_id] for index, mask_id in mask_ids.items() if mask_id in self._code_maps}


def _create_code_map(categories: tuple[Category, ...], is_used: Bools) -> CodeMap | None:
    """Return the code map that keeps the used `categories`, or None if all remain."""
    category_count = len(categories)
    if is_used.any() and category_count <= _MAX_UNPRUNED_CATEGORIES:
        return None
    is_text = isinstance(categories[0], str)
    if is_text:
        is_used = is_used | [str(category).lower() in _MISSING_MARKERS for category in categories]
    if is_used.all():
        return None
    kept_codes = np.flatnonzero(is_used)
    kept_categories = tuple(categories[code] for code in kept_codes.tolist())
    # A column has at least one category, which gives its type. A placeholder is treated as unseen.
    kept_categories = kept_categories or ("0" if is_text else 0,)
    old_codes = np.full(len(kept_categories) + 2, category_count)
    old_codes[: len(kept_codes)] = kept_codes
    old_codes[-1] += 1
    new_codes = np.full(category_count + 2, len(kept_categories))
    new_codes[kept_codes] = np.arange(len(kept_codes))
    new_codes[-1] += 1
    return CodeMap(kept_categories, old_codes, new_codes)


def _prune_schema(schema: Schema, code_maps: dict[int, CodeMap]) -> Schema:
    if not code_maps:
        return schema
    columns = list(schema.columns)
    for index, code_map in code_maps.items():
        columns[index] = replace(columns[index], categories=code_map.categories, is_pruned=True)
    provenance = schema.provenance
    if provenance.fingerprint:
        new_codes = {index: code_map.new_codes for index, code_map in code_maps.items()}
        provenance = replace(provenance, fingerprint=provenance.fingerprint.replace_codes(new_codes))
    return Schema(tuple(columns), provenance)
