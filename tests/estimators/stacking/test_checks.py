"""Run scikit-learn's estimator checks on the voting and stacking estimators."""

from sklearn.utils.estimator_checks import parametrize_with_checks

import boscage


def make_tree_members(class_suffix):
    tree_class = getattr(boscage, f"DecisionTree{class_suffix}")
    return [("deep", tree_class(max_depth=5, random_state=0)), ("shallow", tree_class(max_depth=2, random_state=0))]


@parametrize_with_checks(
    [
        boscage.VotingClassifier(make_tree_members("Classifier"), voting="soft", n_jobs=1),
        boscage.VotingRegressor(make_tree_members("Regressor"), n_jobs=1),
        boscage.StackingClassifier(make_tree_members("Classifier"), cv=2, n_jobs=1),
        boscage.StackingRegressor(make_tree_members("Regressor"), "greedy", cv=2, n_jobs=1),
    ],
)
def test_estimator_passes_sklearn_checks(estimator, check):
    check(estimator)
