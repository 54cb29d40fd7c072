"""Test boosting with its "auto" parameters: early stopping, the refit and derived features."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.metrics import log_loss, roc_auc_score
from support.training_data import bin_into_classes, make_numeric_data

import boscage
from boscage import GradientBoostingClassifier, GradientBoostingRegressor
from boscage.data.schema import Schema
from boscage.estimators.boosting.feature_engineering import ENCODING_FOLDS, fit_derived_features


def make_default_classifier(**parameters):
    return GradientBoostingClassifier(random_state=0, **parameters)


def make_default_regressor(**parameters):
    return GradientBoostingRegressor(random_state=0, **parameters)


def make_high_cardinality_data(n_rows, seed):
    """Return a frame and y. The column "shop" has 600 categories, more than `max_bins`, with distinct effects."""
    rng = np.random.default_rng(seed)
    shop_ids = rng.integers(0, 600, n_rows)
    x = rng.normal(size=n_rows)
    frame = pd.DataFrame({"shop": [f"s{shop_id}" for shop_id in shop_ids], "x": x, "noise": rng.random(n_rows)})
    return frame, 2 * np.sin(shop_ids * shop_ids) + x + rng.normal(0, 0.5, n_rows)


def test_defaults_have_lower_error_than_conventional_parameters():
    X, y = make_numeric_data(1000)
    test_set = make_numeric_data(3000, seed=1)
    model = make_default_regressor().fit(X, y)
    conventional = make_default_regressor(early_stopping=False, learning_rate=0.1).fit(X, y)
    assert 1 - model.score(*test_set) < 0.9 * (1 - conventional.score(*test_set))


def test_settings_are_resolved_and_describe_the_trees():
    model = make_default_regressor().fit(*make_numeric_data())
    assert "auto" not in model.settings_.values()
    assert model.settings_["n_estimators"] == model.n_estimators_ == model.trees_.n_trees
    assert np.diff(model.trees_.leaf_offsets).max() <= model.settings_["max_leaf_nodes"]


@pytest.mark.parametrize("early_stopping", [True, "auto"])
def test_explicit_parameters_override_defaults(early_stopping):
    explicit = {"n_estimators": 12, "learning_rate": 0.07, "max_leaf_nodes": 5, "min_samples_leaf": 30, "reg_lambda": 3}
    model = make_default_regressor(early_stopping=early_stopping, **explicit).fit(*make_numeric_data())
    assert explicit.items() <= model.settings_.items()
    assert np.diff(model.trees_.leaf_offsets).tolist() == [5] * 12
    assert model.trees_.leaf_weights.min() >= 30


def test_only_the_refit_trains_on_all_rows():
    X, y = make_numeric_data()
    with_refit = make_default_regressor().fit(X, y)
    without_refit = make_default_regressor(refit=False, validation_fraction=0.5).fit(X, y)
    assert with_refit.trees_.slice_trees(0, 1).leaf_weights.sum() == len(X)
    assert without_refit.trees_.slice_trees(0, 1).leaf_weights.sum() == len(X) / 2


def test_defaults_generalize_from_thirty_rows():
    X, y = make_numeric_data(30)
    X_test, y_test = make_numeric_data(seed=1)
    assert make_default_regressor().fit(X, y).score(X_test, y_test) > 0.4
    assert make_default_classifier().fit(X, y > 0).score(X_test, y_test > 0) > 0.75


def test_class_with_one_row_is_kept_with_low_probability():
    X, y = make_numeric_data()
    X_test, y_test = make_numeric_data(seed=1)
    labels = bin_into_classes(y, 2)
    labels[0] = 2
    model = make_default_classifier().fit(X, labels)
    assert model.classes_.tolist() == [0, 1, 2]
    assert 0 < model.predict_proba(X_test)[:, 2].mean() < 0.01
    assert model.score(X_test, y_test > np.median(y)) > 0.85


def test_rare_positive_class_is_ranked_and_calibrated():
    X, y = make_numeric_data(20_000)
    X_test, y_test = make_numeric_data(20_000, seed=1)
    threshold = np.quantile(y, 0.999)
    probabilities = make_default_classifier().fit(X, y > threshold).predict_proba(X_test)[:, 1]
    assert roc_auc_score(y_test > threshold, probabilities) > 0.98
    assert 0.0003 < probabilities.mean() < 0.003


@pytest.mark.parametrize("rows_per_id", [1, 2, 5])
def test_id_column_does_not_leak_the_target(rows_per_id):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"id": [f"row {row // rows_per_id}" for row in range(3000)], "x": rng.random(3000)})
    model = make_default_classifier().fit(frame, rng.integers(0, 2, 3000))
    assert log_loss(rng.integers(0, 2, 3000), model.predict_proba(frame)) < np.log(2) + 0.01


def test_uniform_weights_that_sum_to_one_equal_no_weights():
    X, y = make_numeric_data(512)
    weighted = make_default_classifier().fit(X, y > 0, np.full(512, 1 / 512))
    unweighted = make_default_classifier().fit(X, y > 0)
    assert_allclose(weighted.predict_proba(X), unweighted.predict_proba(X), atol=1e-6)


def test_high_cardinality_column_is_encoded_and_receives_the_importance(tmp_path):
    frame, y = make_high_cardinality_data(9000, seed=0)
    test_frame, y_test = make_high_cardinality_data(3000, seed=1)
    model = make_default_regressor().fit(frame, y)
    without_encoding = make_default_regressor(derive_features=False).fit(frame, y)
    assert model.score(test_frame, y_test) > 0.85 > without_encoding.score(test_frame, y_test)
    assert model.feature_importances_.argsort().tolist() == [2, 1, 0]

    model.save(tmp_path / "model")
    new_frame = test_frame.assign(shop=["unseen", None, "s1"] * 1000)
    assert_array_equal(boscage.load(tmp_path / "model").predict(new_frame), model.predict(new_frame))
    assert_allclose(list(model.staged_predict(new_frame[:9]))[-1], model.predict(new_frame[:9]))
    unseen_rows = new_frame[::3]
    assert abs((model.predict(unseen_rows) - unseen_rows["x"]).mean()) < 0.5


def test_target_encoding_is_the_smoothed_out_of_fold_mean():
    frame, y = make_high_cardinality_data(2000, seed=0)
    schema, table = Schema.infer_and_encode(frame)
    fold_indices = np.arange(2000) % ENCODING_FOLDS
    weights = np.tile([0.5, 1.5], 1000)
    derived, training_table = fit_derived_features(schema, table, ([0], []), y[None], weights, fold_indices)
    prediction_table = derived.append_to(table)

    log_count_column = 3
    encoding_column = 4
    prior_weight = 10
    deviations = (y - np.average(y, weights=weights)) * weights
    for row in range(50):
        is_same_shop = (frame["shop"] == frame["shop"][row]).to_numpy()
        is_out_of_fold = fold_indices != fold_indices[row]
        for encoded_table, mask in (training_table, is_same_shop & is_out_of_fold), (prediction_table, is_same_shop):
            expected = deviations[mask].sum() / (weights[mask].sum() + prior_weight)
            counted_rows = is_same_shop.sum() - (encoded_table is training_table)  # a training row counts the others
            is_encoded = counted_rows >= 5
            assert encoded_table.get_column(encoding_column)[row] == pytest.approx(expected * is_encoded)
            assert encoded_table.get_column(log_count_column)[row] == int(np.log2(max(counted_rows, 5) + 1))


def test_day_of_week_generalizes_to_later_dates():
    timestamps = pd.Series(pd.date_range("1965-01-01", periods=4000, freq="19h"))
    frame = pd.DataFrame({"timestamp": timestamps.where(timestamps.index % 50 > 0)})
    is_weekend = timestamps.dt.day_of_week >= 5
    model = make_default_classifier().fit(frame[:3000], is_weekend[:3000])
    assert model.score(frame[3000:], is_weekend[3000:]) > 0.98


def test_constraints_hold_with_default_parameters():
    frame, y = make_high_cardinality_data(3000, seed=0)
    model = make_default_regressor(monotonic_cst={"noise": 1}, interaction_cst=[["shop"], ["x", "noise"]]).fit(frame, y)
    grid = frame.iloc[np.arange(20).repeat(30)].assign(noise=np.tile(np.linspace(0, 1, 30), 20))
    assert np.diff(model.predict(grid).reshape(20, 30)).min() >= 0
    assert np.ptp(model.predict(frame.assign(shop="s1")) - model.predict(frame.assign(shop="s2"))) < 1e-9


@pytest.mark.parametrize(
    "parameters",
    [
        {"n_folds": 2, "early_stopping": False},
        {"n_folds": 2, "refit": False},
        {"n_folds": 3, "validation_fraction": 0.4},
        {"warm_start": True, "derive_features": True},
    ],
)
def test_conflicting_parameters_are_rejected(parameters):
    with pytest.raises(ValueError, match=r"fold|warm"):
        make_default_regressor(**parameters).fit(*make_numeric_data())


def test_one_row_per_class_gives_uniform_probabilities():
    X, _ = make_numeric_data(12)
    model = make_default_classifier().fit(X, np.arange(12))
    assert_allclose(model.predict_proba(X[:3]), 1 / 12)


def test_bagged_boosters_use_groups_for_early_stopping():
    groups = np.arange(200).repeat(5)
    X = make_numeric_data(200)[0][groups]
    noise = np.random.default_rng(0).normal(size=200)[groups]
    ensemble = boscage.BaggingRegressor(make_default_regressor(), 2, random_state=0).fit(X, noise, groups=groups)
    assert ensemble.score(X, noise) < 0.4


def test_extreme_quantile_raises_the_default_min_samples_leaf():
    X, y = make_numeric_data(3000)
    X_test, y_test = make_numeric_data(6000, seed=1)
    model = make_default_regressor(loss="quantile", quantile=0.02).fit(X, y)
    assert model.trees_.leaf_weights.min() >= 100
    assert np.mean(y_test < model.predict(X_test)) == pytest.approx(0.02, abs=0.01)


@pytest.mark.parametrize("level_count", [2, 3])
def test_pure_interaction_of_a_balanced_design_is_learned(level_count):
    X = np.indices((level_count, level_count)).reshape(2, -1).T.repeat(50, axis=0)
    y = X[:, 0] == X[:, 1]
    assert boscage.GradientBoostingClassifier(random_state=0).fit(X, y).score(X, y) == 1
    assert boscage.GradientBoostingRegressor(random_state=0).fit(X, 1.0 * y).score(X, 1.0 * y) > 0.99


def test_uninformative_categorical_columns_barely_increase_the_loss():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.normal(size=(12_000, 3))).add_prefix("x")
    y = frame["x0"] * frame["x1"] + np.abs(frame["x2"]) + rng.logistic(size=len(frame)) > 0.8
    noisy_frame = frame.assign(**{f"c{index}": rng.integers(40, size=len(y)).astype(str) for index in range(4)})

    def compute_test_loss(X):
        model = make_default_classifier().fit(X[:3000], y[:3000])
        return log_loss(y[3000:], model.predict_proba(X[3000:]))

    assert compute_test_loss(noisy_frame) < 1.05 * compute_test_loss(frame)


def test_predict_log_proba_is_the_log_of_predict_proba():
    frame, y = make_high_cardinality_data(200, seed=0)
    model = make_default_classifier(n_estimators=3).fit(frame, y > 0)
    assert_allclose(np.exp(model.predict_log_proba(frame)), model.predict_proba(frame))


@pytest.mark.parametrize(("max_bins", "expected"), [("auto", 32), (20, 20), (100, 100)])
def test_wide_table_uses_the_resolved_max_bins(max_bins, expected):
    X = np.pad(np.arange(200.0)[:, None], ((0, 0), (0, 999)))
    model = make_default_regressor(
        n_estimators=3,
        learning_rate=0.5,
        max_leaf_nodes=None,
        min_samples_leaf=1,
        max_bins=max_bins,
        reg_lambda=0,
        path_smoothing=0,
    )
    model.fit(X, X[:, 0])
    assert len(set(model.predict(X))) == model.settings_["max_bins"] == expected
