"""The host-side state that all backends share."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from boscage.data.labels import LabelData
from boscage.data.table import Table
from boscage.inference.predictor import add_predictions
from boscage.jit.structs import Floats, Floats2D, Ints
from boscage.numerics.row_sampling import sample_rows
from boscage.training.bin_mapper import BinMapper
from boscage.training.gbdt.column_sampler import ColumnSampler, create_column_sampler
from boscage.training.gbdt.driver import BestFirstDriver, create_driver
from boscage.training.gbdt.gradient_format import GradientScales, choose_gradient_format, quantize_weights
from boscage.training.gbdt.params import MAX_LEAVES, BoosterParams, BoostingProblem, compute_max_leaves
from boscage.training.split_gain import SplitParams
from boscage.training.tree_buffer import create_tree_buffer
from boscage.trees.model import TreeEnsemble

# The initial capacity of the tree buffer, so that a small fit never resizes it.
_INITIAL_TREES = 128
_INITIAL_LEAVES = 2048
_NOISE_SAMPLE_ROWS = 4096  # from which the gain of a random split is estimated, for `category_penalty`


class BaseBackend(ABC):
    def __init__(self, mapper: BinMapper, problem: BoostingProblem, labels: LabelData, params: BoosterParams) -> None:
        self.max_leaves = compute_max_leaves(params, labels)
        self._mapper = mapper
        self._problem = problem
        self._labels = labels
        self._params = params
        self._format = choose_gradient_format(labels)
        self._scales = GradientScales(1.0, 1.0)  # of the current gradients
        self._search_scales: GradientScales | None = None  # in which `_split_params` is expressed
        self._split_params = SplitParams(
            min_leaf_rows=params.min_samples_leaf,
            monotone_constraints=problem.monotone_constraints,
            has_monotone_constraints=bool(problem.monotone_constraints.any()),
        )
        self._buffer = create_tree_buffer(mapper, problem.objective.n_outputs if problem.has_vector_leaves else 1)
        self._buffer.reserve(_INITIAL_TREES, _INITIAL_LEAVES)
        self._buffer.weight_unit, self._fixed_weights = quantize_weights(labels.weights)
        self._noise_sample_rows = None
        if params.category_penalty and (mapper.categorical & mapper.is_non_constant).any():
            self._noise_sample_rows = sample_rows(labels.n_rows, labels.weights, _NOISE_SAMPLE_ROWS)

    @abstractmethod
    def _get_gradient_pairs(self, rows: Ints) -> Ints:
        """Return the pairs on which trees are grown for `rows`, with shape (n_pairs, len(rows), 2)."""

    def _create_driver(self, has_costly_batches: bool) -> BestFirstDriver:
        max_depth = self._params.max_depth or MAX_LEAVES
        channel_count = self._problem.channel_count
        return create_driver(self._split_params, channel_count, self.max_leaves, max_depth, has_costly_batches)

    def _create_column_sampler(self) -> ColumnSampler:
        params = self._params
        fractions = params.colsample_bytree, params.colsample_bylevel, params.colsample_bynode
        interactions = self._problem.interaction_constraints
        return create_column_sampler(self._mapper.is_non_constant, fractions, interactions, self.max_leaves)

    def _rescale_penalties(self, scales: GradientScales) -> None:
        """Express the penalties in the fixed-point units of gradient pairs that have `scales`."""
        if scales == self._search_scales:
            return
        self._search_scales = scales
        params = self._params
        row_hessian = self._problem.objective.typical_hessian * self._problem.weight_unit * scales.hessian
        # An L1 penalty has no meaning for a sketch of the gradients.
        self._split_params.l1 = 0.0 if self._problem.has_vector_leaves else params.reg_alpha * scales.gradient
        self._split_params.l2 = params.reg_lambda * scales.hessian
        self._split_params.hessian_per_threshold = (params.rows_per_threshold or 0) * row_hessian
        self._split_params.category_smoothing = params.category_smoothing * row_hessian
        self._buffer.gain_unit = scales.gain_unit

    def _estimate_category_gain_costs(self) -> Floats | None:
        """Return `SplitSearchState.category_gain_cost` for each output, or None if there is no such penalty."""
        if self._noise_sample_rows is None:
            return None
        noise_gains = self._format.estimate_noise_gains(self._get_gradient_pairs(self._noise_sample_rows))
        return self._params.category_penalty * noise_gains


def add_table_predictions(trees: TreeEnsemble, tables: Sequence[Table], scores: Floats2D, thread_count: int) -> None:
    """Add the predictions of `trees` to `scores`, which has a column for each row of all `tables`."""
    start = 0
    for table in tables:
        add_predictions(trees, table, scores[:, start : start + table.n_rows].T, thread_count)
        start += table.n_rows
