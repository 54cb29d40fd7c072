"""One boosting iteration, independent of the backend."""

from boscage.data.labels import LabelData
from boscage.numerics.rng import derive_seed
from boscage.training.gbdt.backend import TrainingBackend
from boscage.training.gbdt.params import MAX_LEAVES, BoosterParams, BoostingProblem

_CUMULATIVE_RATE_PER_DOUBLING = 10.0  # iterations times learning rate after which the leaf limit has doubled
_MAX_DOUBLINGS = 20


class Booster:
    """Adds trees to one model. Its state is the backend's scores and `is_stalled`."""

    def __init__(
        self, backend: TrainingBackend, problem: BoostingProblem, params: BoosterParams, labels: LabelData
    ) -> None:
        self.backend = backend
        self.is_stalled = False  # whether the last line search made no progress
        self._problem = problem
        self._params = params
        self._labels = labels

    def train_one_iteration(self, iteration: int) -> None:
        backend = self.backend
        backend.begin_iteration(derive_seed(self._problem.seed, iteration), self._get_leaf_limit(iteration))
        self._problem.objective.begin_iteration(self._labels, backend.get_scores)
        backend.compute_gradients()
        # If many targets equal their scores, no single step size may lower a pinball or Huber loss. The iteration
        # after such a stall renews each leaf separately instead.
        if self._params.line_search and not self.is_stalled:
            self.is_stalled = backend.add_trees_with_line_search()
        else:
            self.is_stalled = False
            backend.add_trees()

    def _get_leaf_limit(self, iteration: int) -> int:
        first_limit = self._params.first_leaf_nodes or MAX_LEAVES
        doublings = min(iteration * self._params.learning_rate / _CUMULATIVE_RATE_PER_DOUBLING, _MAX_DOUBLINGS)
        return min(int(first_limit * 2**doublings), self.backend.max_leaves)
