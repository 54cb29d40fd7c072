from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from scipy import stats
from sklearn import metrics
from sklearn.linear_model import Ridge

import boscage
from boscage.data.provenance import Provenance
from boscage.evaluation import estimate_training_row_fraction, evaluate, select_positive_class

# These models return X as their prediction.
IDENTITY_CLASSIFIER = SimpleNamespace(classes_=np.arange(2), predict_proba=lambda X: np.column_stack([1 - X, X]))
IDENTITY_REGRESSOR = SimpleNamespace(predict=lambda X: X)


def compute_scores(model, *args, **kwargs):
    return evaluate(model, *args, **kwargs, may_be_training_rows=False).scores


def test_classification_scores_match_scikit_learn():
    rng = np.random.default_rng(0)
    tied_probabilities = rng.choice([0.05, 0.1, 0.4, 0.6, 0.8, 0.9], 300)
    weights = rng.integers(0, 4, 300)
    y = (rng.random(300) < tied_probabilities) & (tied_probabilities != 0.1) & (tied_probabilities != 0.9)
    actual = compute_scores(IDENTITY_CLASSIFIER, tied_probabilities, y.astype(int), weights)
    for field, predictions in ("value", tied_probabilities), ("baseline", np.full(300, np.average(y, weights=weights))):
        assert {name: getattr(score, field) for name, score in actual.items()} == pytest.approx(
            {
                "accuracy": metrics.accuracy_score(y, predictions > 0.5, sample_weight=weights),
                "balanced_accuracy": metrics.balanced_accuracy_score(y, predictions > 0.5, sample_weight=weights),
                "log_loss": metrics.log_loss(y, predictions, sample_weight=weights),
                "roc_auc": metrics.roc_auc_score(y, predictions, sample_weight=weights),
                "average_precision": metrics.average_precision_score(y, predictions, sample_weight=weights),
            }
        )


def test_regression_scores_match_scikit_learn():
    y, predictions, weights = np.random.default_rng(0).random((3, 200))
    assert {
        name: score.value for name, score in compute_scores(IDENTITY_REGRESSOR, predictions, y, weights).items()
    } == pytest.approx(
        {
            "rmse": metrics.root_mean_squared_error(y, predictions, sample_weight=weights),
            "mae": metrics.mean_absolute_error(y, predictions, sample_weight=weights),
            "r2": metrics.r2_score(y, predictions, sample_weight=weights),
        }
    )
    quantile_model = SimpleNamespace(predict=lambda X: X, loss="quantile", quantile=0.9)
    assert compute_scores(quantile_model, predictions, y)["pinball_loss"].value == pytest.approx(
        metrics.mean_pinball_loss(y, predictions, alpha=0.9)
    )


@pytest.mark.parametrize("copy_count", [1, 5])
def test_intervals_have_nominal_coverage_with_duplicated_rows_in_groups(copy_count):
    rng = np.random.default_rng(0)
    groups = np.arange(200).repeat(copy_count)

    def score_random_sample(n_rows, rows=slice(None), groups=None):
        probabilities = rng.random(n_rows)
        y = (rng.random(n_rows) < probabilities).astype(int)
        return compute_scores(IDENTITY_CLASSIFIER, probabilities[rows], y[rows], None, groups) | compute_scores(
            IDENTITY_REGRESSOR, probabilities[rows], y[rows], None, groups
        )

    population_values = {
        "accuracy": 0.75,
        "log_loss": 0.5,
        "roc_auc": 5 / 6,
        "rmse": 6**-0.5,
        "mae": 1 / 3,
        "r2": 1 / 3,
    }
    samples = [score_random_sample(200, groups, groups) for _ in range(200)]
    for name, value in population_values.items():
        assert 0.9 <= np.mean([scores[name].low <= value <= scores[name].high for scores in samples]) <= 0.99, name


def test_perfect_accuracy_has_wilson_interval_and_undefined_score_is_absent():
    actual = compute_scores(IDENTITY_CLASSIFIER, np.full(20, 0.9), np.ones(20, int))
    assert actual["accuracy"].low == pytest.approx(stats.binomtest(20, 20).proportion_ci(method="wilson").low)
    assert "roc_auc" not in actual


@pytest.mark.parametrize(
    "model", [boscage.DecisionTreeRegressor(max_depth=1), boscage.BaggingRegressor(Ridge(), 2, n_jobs=1)]
)
def test_training_rows_are_detected_after_reordering_and_saving(tmp_path, model):
    rng = np.random.default_rng(0)
    X = pd.DataFrame(rng.normal(size=(4000, 3)), columns=list("abc"))
    model.fit(X[:2000], X["a"][:2000]).save(tmp_path / "model")
    model = boscage.load(tmp_path / "model")
    assert (
        estimate_training_row_fraction(model, X[:2000].sample(frac=1, random_state=0)[list("cba")].astype(np.float32))
        == 1
    )
    assert estimate_training_row_fraction(model, X[:2000].sample(500, random_state=0)) > 0.7
    assert estimate_training_row_fraction(model, X) == pytest.approx(0.5)
    assert estimate_training_row_fraction(model, X[2000:]) == 0
    assert estimate_training_row_fraction(model.fit(X[2000:], X["a"][2000:]), X[:2000]) == 0


@pytest.mark.parametrize("n_values", [2, 10, 30])
def test_repeated_values_do_not_cause_false_training_overlap(n_values):
    X = np.random.default_rng(0).integers(0, n_values, (22_000, 3))
    model = boscage.DecisionTreeRegressor(max_depth=1).fit(X[:20_000], X[:20_000, 0])
    assert estimate_training_row_fraction(model, X[20_000:]) == 0
    assert estimate_training_row_fraction(model, scipy.sparse.csr_array(X[:20_000])) == 1


def test_stored_row_hashes_are_stable():
    model = boscage.DecisionTreeRegressor().fit([[0.0, 1.5], [np.nan, -2.0]], [0, 1])
    assert model.schema_.provenance.to_json() == {"rows": {"count": 2, "hashes": "0eb1c8db52f6536a"}}


@pytest.mark.parametrize(
    "description",
    [{"rows": {"count": 3, "hashes": "00"}}, {"held_out": {"count": 1, "scores": {"r2": [0.5, "a", 0.5, 0.5]}}}],
)
def test_malformed_provenance_is_rejected(description):
    with pytest.raises(ValueError, match="its"):
        Provenance().update_from_json(description)


@pytest.mark.parametrize(("classes", "expected_index"), [(["no", "yes"], 1), (["Yes", "no"], 0), (["a", "b"], 1)])
def test_positive_class_is_affirmative_label_or_minority_class(classes, expected_index):
    assert select_positive_class(np.array(classes), np.array([0.8, 0.2])) == expected_index
