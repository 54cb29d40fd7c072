"""Count the categories that a model did not see in training.

The model treats them as infrequent categories, but they may be misspellings, so the commands report them. They
cannot be counted in a column whose unused categories the model file omits.
"""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field

import polars as pl

from boscage.data.schema import Schema
from boscage.io.series import get_unique_values
from boscage.utils.formatting import format_count


@dataclass
class UnseenCategoryCounts:
    """The number of rows with an unseen category, and the first such category, both by column name."""

    row_counts: Counter[str] = field(default_factory=Counter)
    examples: dict[str, str] = field(default_factory=dict)

    @classmethod
    def from_frame(cls, X: pl.DataFrame, schema: Schema) -> UnseenCategoryCounts:
        """Count the unseen categories in the text columns of `X`, whose columns are in the order of `schema`."""
        counts = cls()
        for series, column in zip(X, schema.columns, strict=True):
            if column.is_text and not column.is_pruned and series.dtype == pl.String:
                values = series.alias("values")  # Polars interprets some column names as patterns
                known_categories = set(column.categories)
                unseen_categories = [value for value in get_unique_values(values) if value not in known_categories]
                if unseen_categories:
                    counts.row_counts[series.name] = int(values.is_in(unseen_categories).sum())
                    counts.examples[series.name] = unseen_categories[0]
        return counts

    def update(self, other: UnseenCategoryCounts) -> None:
        """Add the counts of later rows, keeping the earlier examples."""
        self.row_counts += other.row_counts
        for name, example in other.examples.items():
            self.examples.setdefault(name, example)

    def format_notices(self) -> list[str]:
        return [
            f"{name}: a category not seen in training, such as {example!r}, "
            f"in {format_count(self.row_counts[name], 'row')}."
            for name, example in self.examples.items()
        ]
