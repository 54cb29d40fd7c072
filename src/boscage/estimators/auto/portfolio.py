"""List the candidates of an automatic ensemble.

The selection depends only on the loss, the table's shape and the target's skewness. The names are public and stored in
model files, and they seed the boosters.
"""

from boscage.estimators.auto.candidate import Candidate, count_outputs
from boscage.estimators.auto.dense_learners import LinearLearner, MlpLearner, has_skewed_target
from boscage.estimators.auto.selection_metric import SelectionMetric
from boscage.estimators.auto.tree_learners import BoostingLearner, ForestLearner
from boscage.estimators.meta.folds import MemberDataset

BASELINE_CANDIDATE = "boosting"  # the default booster; the ensemble weights are shrunk toward it
FALLBACK_CANDIDATE = "linear"  # fast, and needs no compiled kernel

_SHALLOW_BOOSTER_PARAMETERS = {"max_depth": 4, "rows_per_threshold": None, "subsample": 0.7}


def build_portfolio(data: MemberDataset, metric: SelectionMetric) -> dict[str, Candidate]:
    """Return the candidates by name in execution order, which puts the most promising first for a time limit."""
    loss = metric.booster_parameters["loss"]
    n_outputs = count_outputs(data.n_classes)
    is_boosting_slow = n_outputs > 3 and n_outputs * len(data.targets) >= 100_000
    candidates = {
        FALLBACK_CANDIDATE: Candidate(LinearLearner(clip_sigmas=4.0)),
        BASELINE_CANDIDATE: Candidate(BoostingLearner()),
        "boosting_pairs": Candidate(BoostingLearner(max_numeric_crosses=32)),
        "boosting_crosses": Candidate(BoostingLearner(max_numeric_crosses=6, uses_categorical_crosses=True)),
        "network": Candidate(MlpLearner(), keeps_fold_models=True),
        "boosting_log_link": Candidate(BoostingLearner({"loss": "tweedie"}, max_numeric_crosses=6)),
        "boosting_shallow": Candidate(BoostingLearner(_SHALLOW_BOOSTER_PARAMETERS)),
        "splines": Candidate(LinearLearner(segment_count=8, importance_exponent=0.25, allows_log_link=True)),
        "kernel": Candidate(LinearLearner(importance_exponent=0.25, allows_log_link=True, landmark_count=300)),
        "extra_trees": Candidate(ForestLearner("ExtraTrees", min_samples_leaf=2)),
        "random_forest": Candidate(
            ForestLearner("RandomForest", min_samples_leaf=8, parameters={"max_features": "sqrt"})
        ),
    }
    if loss != "squared_error" or not has_skewed_target(data):
        del candidates["boosting_log_link"]
    if sum(~data.X.schema.categorical_mask) < 2:
        del candidates["boosting_pairs"]
    if is_boosting_slow:
        del candidates["boosting_crosses"], candidates["boosting_shallow"]
    if loss == "quantile":  # the other learners estimate the mean
        return {
            name: candidate for name, candidate in candidates.items() if isinstance(candidate.learner, BoostingLearner)
        }
    return candidates
