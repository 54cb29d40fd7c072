"""A forest's out-of-bag estimates: each row is predicted by the trees whose bootstrap samples omit it."""

from collections.abc import Iterator
from itertools import pairwise

import numpy as np
import scipy.sparse

from boscage.data.table import DenseTable, SparseTable, Table
from boscage.inference.predictor import predict_leaf_indices
from boscage.jit.structs import Floats, Floats2D, Ints
from boscage.training.cart.bootstrap import BootstrapSampler
from boscage.training.cart.params import TargetMatrix
from boscage.trees.model import TreeEnsemble

_LEAF_INDICES_PER_BATCH = 2**23  # rows * trees
_MIN_TREES_PER_BATCH = 8


class OutOfBagScorer:
    """Running out-of-bag predictions, and their weighted error after each tree.

    `squared_errors` holds the mean squared error, which for classification is the Brier score. `errors` holds the same
    for regression, and the misclassification rate for classification.
    """

    def __init__(
        self, table: Table, targets: TargetMatrix, weights: Floats | None, sampler: BootstrapSampler, n_jobs: int | None
    ) -> None:
        self._table = table
        self._targets = targets
        self._sampler = sampler
        self._n_jobs = n_jobs
        self.weights = np.ones(table.n_rows) if weights is None else weights
        self.squared_errors: list[float] = []
        self.errors: list[float] = []
        # By row, over the trees for which it is out of bag:
        self._value_sums = np.zeros((table.n_rows, targets.leaf_size))
        self._tree_counts = np.zeros(table.n_rows)
        self._row_squared_errors = np.zeros(table.n_rows)
        self._row_errors = np.zeros(table.n_rows)

    def add_trees(self, trees: TreeEnsemble) -> None:
        """Add the predictions of the forest's next `trees`, and extend both error curves."""
        for rows, values in self._iterate_tree_predictions(trees, self._table, len(self.errors)):
            value_sums = self._value_sums.take(rows, axis=0) + values
            tree_counts = self._tree_counts[rows] + 1
            self._value_sums[rows] = value_sums
            self._tree_counts[rows] = tree_counts

            squared_errors = self._compute_squared_errors(value_sums / tree_counts[:, None], rows)
            self._row_squared_errors[rows] = squared_errors
            is_classification = len(self._targets.classes) > 0
            self._row_errors[rows] = (
                self._compute_label_errors(value_sums, rows) if is_classification else squared_errors
            )

            scored_weight = self.weights.sum(where=self._tree_counts > 0)
            for curve, row_errors in (self.squared_errors, self._row_squared_errors), (self.errors, self._row_errors):
                curve.append((row_errors * self.weights).sum() / scored_weight if scored_weight else np.nan)

    def compute_predictions(self) -> Floats2D:
        """Return each row's mean out-of-bag leaf values, or NaN for a row that is in every tree's sample."""
        return self._value_sums / np.where(self._tree_counts, self._tree_counts, np.nan)[:, None]

    def compute_permutation_importances(self, trees: TreeEnsemble, seed: int) -> Floats:
        """Return the mean increase in a tree's out-of-bag squared error when each column is permuted."""
        permutation = np.random.default_rng(seed).permutation(self._table.n_rows)
        baseline_error = self._compute_mean_tree_error(trees, self._table)
        importances = np.zeros(trees.n_features)
        for feature in np.unique(trees.splits["feature"]):
            permuted_table = _permute_column(self._table, feature, permutation)
            importances[feature] = self._compute_mean_tree_error(trees, permuted_table) - baseline_error
        return importances

    def _compute_mean_tree_error(self, trees: TreeEnsemble, table: Table) -> float:
        """Return the weighted mean squared error of the individual trees on their out-of-bag rows of `table`."""
        total_error = total_weight = 0.0
        for rows, values in self._iterate_tree_predictions(trees, table, 0):
            total_error += (self._compute_squared_errors(values, rows) * self.weights[rows]).sum()
            total_weight += self.weights[rows].sum()
        return total_error / (total_weight or 1)

    def _iterate_tree_predictions(
        self, trees: TreeEnsemble, table: Table, first_tree_index: int
    ) -> Iterator[tuple[Ints, Floats2D]]:
        """Yield each tree's out-of-bag rows and their leaf values. `trees` starts at tree `first_tree_index`."""
        batch_size = max(_MIN_TREES_PER_BATCH, _LEAF_INDICES_PER_BATCH // table.n_rows)
        for start in range(0, trees.n_trees, batch_size):
            batch = trees if batch_size >= trees.n_trees else trees.slice_trees(start, start + batch_size)
            leaves = predict_leaf_indices(batch, table, self._n_jobs)
            value_rows = batch.get_leaf_value_rows()
            for index, leaf_offset in enumerate(batch.leaf_offsets[:-1]):
                rows = np.flatnonzero(self._sampler.compute_row_counts(first_tree_index + start + index) == 0)
                yield rows, batch.values.take(value_rows[leaf_offset + leaves[rows, index]], axis=0)

    def _compute_squared_errors(self, predictions: Floats2D, rows: Ints) -> Floats:
        """Return the squared error of each of `rows`, averaged over the targets. `predictions` is overwritten."""
        if len(self._targets.values):
            predictions -= self._targets.values[:, rows].T
        for classes in self._targets.classes:
            predictions[np.arange(len(rows)), classes[rows]] -= 1
        return np.einsum("ij,ij->i", predictions, predictions) / self._targets.n_targets

    def _compute_label_errors(self, value_sums: Floats2D, rows: Ints) -> Floats:
        """Return the fraction of the targets that are misclassified in each of `rows`."""
        is_misclassified = [
            start + value_sums[:, start:stop].argmax(axis=1) != classes[rows]
            for classes, (start, stop) in zip(self._targets.classes, pairwise(self._targets.class_offsets), strict=True)
        ]
        return np.mean(is_misclassified, axis=0)


def _permute_column(table: Table, feature: int, permutation: Ints) -> Table:
    """Return a table in which row i of column `feature` holds the value from row `permutation[i]`."""
    if isinstance(table, DenseTable):
        columns = [table.get_column(index) for index in range(table.n_columns)]
        columns[feature] = columns[feature][permutation]
        return DenseTable.from_columns(columns)
    entries = table.matrix.tocoo()
    rows = np.where(entries.col == feature, np.argsort(permutation)[entries.row], entries.row)
    return SparseTable.from_matrix(scipy.sparse.coo_array((entries.data, (rows, entries.col)), shape=entries.shape))
