"""Run scikit-learn's estimator checks on the tree models."""

from sklearn.base import clone
from sklearn.utils.estimator_checks import parametrize_with_checks

import boscage

SMALL_BOOSTER_PARAMS = {"n_estimators": 20, "learning_rate": 0.3, "early_stopping": False}
ESTIMATORS = [
    boscage.GradientBoostingClassifier(),
    boscage.GradientBoostingRegressor(),
    boscage.GradientBoostingClassifier(n_estimators=20, learning_rate=0.3),  # one check sets n_iter_no_change
    boscage.GradientBoostingRegressor(**SMALL_BOOSTER_PARAMS),
    boscage.GradientBoostingRegressor(**SMALL_BOOSTER_PARAMS, loss="absolute_error"),
    boscage.GradientBoostingRegressor(**SMALL_BOOSTER_PARAMS, loss="huber"),
    boscage.DecisionTreeClassifier(),
    boscage.DecisionTreeRegressor(),
    boscage.RandomForestClassifier(10),
    boscage.RandomForestRegressor(10),
    boscage.ExtraTreesClassifier(10),
    boscage.ExtraTreesRegressor(10),
    boscage.AdaBoostClassifier(n_estimators=10),
    boscage.AdaBoostRegressor(n_estimators=10),
]
WEIGHT_EQUIVALENCE_CHECKS = [f"check_sample_weight_equivalence_on_{layout}_data" for layout in ("dense", "sparse")]


def get_expected_failures(estimator):
    """Return the reason for each check that `estimator` is expected to fail, by check name."""
    is_forest = type(estimator).__name__.startswith(("RandomForest", "ExtraTrees"))
    samples_holdout = getattr(estimator, "early_stopping", False) == "auto"
    if is_forest or samples_holdout:
        return dict.fromkeys(WEIGHT_EQUIVALENCE_CHECKS, "repeating rows changes the random row sample")
    return {}


@parametrize_with_checks(ESTIMATORS, expected_failed_checks=get_expected_failures)
def test_estimator_passes_sklearn_checks(estimator, check):
    if hasattr(estimator, "early_stopping") and getattr(check, "func", check).__name__ in WEIGHT_EQUIVALENCE_CHECKS:
        estimator = clone(estimator).set_params(min_samples_leaf=1)  # min_samples_leaf counts rows, not weights
    check(estimator)
