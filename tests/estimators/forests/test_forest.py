"""Random forests and extra trees: sampling, out-of-bag results, warm starts, quantiles and serialisation."""

import pickle

import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import ensemble as sklearn_ensemble
from sklearn import tree as sklearn_tree
from sklearn.base import clone, is_classifier
from sklearn.metrics import r2_score
from support.training_data import bin_into_classes, make_mixed_data, make_numeric_data, predict_proba_or_values

import boscage
from boscage import ExtraTreesClassifier, ExtraTreesRegressor, RandomForestClassifier, RandomForestRegressor

SMALL_FOREST_PARAMS = {"n_estimators": 25, "random_state": 0, "n_jobs": 1}
parametrize_forests = pytest.mark.parametrize(
    "forest_class", [RandomForestClassifier, RandomForestRegressor, ExtraTreesClassifier, ExtraTreesRegressor]
)


def make_forest(forest_class, **params):
    return forest_class(**SMALL_FOREST_PARAMS | params)


def make_dataset(forest_class, n_rows=300, seed=0):
    """Return a frame of mixed column types, and a target that has three classes if `forest_class` is a classifier."""
    frame, y = make_mixed_data(n_rows, seed)
    return frame, bin_into_classes(y, 3) if is_classifier(forest_class()) else y


@pytest.mark.parametrize("family", ["DecisionTree", "RandomForest", "ExtraTrees", "AdaBoost"])
@pytest.mark.parametrize("task", ["Classifier", "Regressor"])
def test_public_attributes_and_score_match_sklearn(family, task):
    X, y = make_numeric_data(1300)
    if task == "Classifier":
        y = bin_into_classes(y, 3)
    reference = getattr(sklearn_tree if family == "DecisionTree" else sklearn_ensemble, family + task)(random_state=0)
    if "n_estimators" in reference.get_params():
        reference.set_params(n_estimators=25)
    removed_names = {"algorithm"}  # removed in scikit-learn 1.8
    params = {name: value for name, value in reference.get_params().items() if name not in removed_names}
    model = getattr(boscage, family + task)(**params).fit(X[:300], y[:300])
    reference.fit(X[:300], y[:300])
    missing_names = {name for name in dir(reference) if not name.startswith("_") and not hasattr(model, name)}
    base_class_names = {"estimator", "estimator_params", "class_weight"}  # inherited in scikit-learn, but unused
    assert missing_names - removed_names <= base_class_names
    assert model.score(X[300:], y[300:]) > reference.score(X[300:], y[300:]) - 0.04


@parametrize_forests
def test_forest_predicts_mean_of_its_trees(forest_class):
    X, y = make_dataset(forest_class)
    model = make_forest(forest_class, n_estimators=5, min_samples_leaf=3).fit(X, y)
    assert_allclose(
        predict_proba_or_values(model, X),
        np.mean([predict_proba_or_values(member, X) for member in model.estimators_], axis=0),
    )
    assert_array_equal(model.apply(X).T, [member.apply(X) for member in model])
    paths, offsets = model.decision_path(X)
    assert_array_equal(paths[:, offsets[3] : offsets[4]].toarray(), model[-2].decision_path(X).toarray())
    assert [member.export_text() for member in model[1:3]] == [model[1].export_text(), model[2].export_text()]
    assert clone(model.estimator_).fit(X, y).splitter == ("best" if model.bootstrap else "random")


@pytest.mark.parametrize("class_weight", [None, "balanced_subsample"])
def test_each_tree_matches_sklearn_on_its_bootstrap_sample(class_weight):
    X, y = make_numeric_data(200)
    y = bin_into_classes(y, 4).clip(0, 2)
    weights = np.random.default_rng(0).uniform(0.7, 1.3, 200)  # below the limit, so the draws alone apply them
    model = make_forest(
        RandomForestClassifier, n_estimators=4, max_features=None, max_depth=2, class_weight=class_weight
    ).fit(X, y, weights)
    for member, rows in zip(model, model.estimators_samples_, strict=True):
        sample_weight = 1 / np.bincount(y[rows])[y[rows]] if class_weight else None
        reference = sklearn_tree.DecisionTreeClassifier(max_depth=2).fit(X[rows], y[rows], sample_weight)
        assert_allclose(member.predict_proba(X[rows]), reference.predict_proba(X[rows]), atol=1e-9)


@parametrize_forests
def test_sparse_forest_is_independent_of_thread_count(forest_class, monkeypatch):
    monkeypatch.setattr("boscage.parallel.thread_pool.count_usable_cores", lambda: 3)
    X = scipy.sparse.random_array((400, 1500), density=0.01, format="csr", random_state=0)
    y = X @ np.random.default_rng(0).normal(size=1500) > 0
    serial_model = make_forest(forest_class, n_estimators=7, n_jobs=1).fit(X, y)
    parallel_model = make_forest(forest_class, n_estimators=7, n_jobs=3).fit(X, y)
    assert_array_equal(serial_model.trees_.splits, parallel_model.trees_.splits)
    assert_array_equal(predict_proba_or_values(serial_model, X), predict_proba_or_values(parallel_model, X))


def test_hard_voting_averages_predicted_labels():
    X, y = make_dataset(RandomForestClassifier)
    soft_model = make_forest(RandomForestClassifier, max_depth=3, voting="soft").fit(X, y)
    hard_model = make_forest(RandomForestClassifier, max_depth=3, voting="hard").fit(X, y)
    expected = np.mean([np.eye(3)[member.predict(X)] for member in soft_model], axis=0)
    assert_allclose(hard_model.predict_proba(X), expected)


@pytest.mark.parametrize(("max_samples", "expected_size"), [(None, 300), (40, 40), (0.5, 150), (1.5, 450)])
def test_bootstrap_sample_has_max_samples_rows(max_samples, expected_size):
    model = make_forest(RandomForestRegressor, max_samples=max_samples).fit(*make_numeric_data(300))
    assert {len(rows) for rows in model.estimators_samples_} == {expected_size}
    assert model[0].tree_.weighted_n_node_samples[0] == expected_size


def test_colsample_bytree_limits_columns_per_tree():
    model = make_forest(RandomForestRegressor, colsample_bytree=0.3).fit(*make_numeric_data(200, 10))
    is_used = np.array([member.feature_importances_ > 0 for member in model])
    assert set(is_used.sum(axis=1)) == {3}
    assert is_used.any(axis=0).all()


@pytest.mark.parametrize(
    ("forest_class", "criterion"),
    [(ExtraTreesRegressor, "squared_error"), (ExtraTreesClassifier, "gini"), (ExtraTreesClassifier, "entropy")],
)
def test_random_thresholds_are_uniform_in_rank_and_improve_with_n_thresholds(forest_class, criterion):
    x = np.exp(np.arange(200) / 20)

    def compute_threshold_ranks(n_thresholds):
        model = make_forest(forest_class, n_estimators=300, max_depth=1, n_thresholds=n_thresholds, criterion=criterion)
        return np.searchsorted(x, [member.tree_.threshold[0] for member in model.fit(x[:, None], x > x[149])])

    assert_allclose(np.quantile(compute_threshold_ranks(1), [0.25, 0.5, 0.75]), [50, 100, 150], atol=17)
    assert np.abs(compute_threshold_ranks(30) - 150).mean() < 6


@parametrize_forests
@pytest.mark.parametrize("direction", [1, -1])
@pytest.mark.parametrize("uses_likelihood", [False, True])
def test_monotonic_constraint_holds(forest_class, direction, uses_likelihood):
    X, y = make_numeric_data(300)
    X[::9, 1] = np.nan
    model = make_forest(forest_class, monotonic_cst=[0, direction, 0, 0])
    if uses_likelihood:
        model.set_params(criterion="entropy" if is_classifier(model) else "poisson")
    model.fit(X, y > 0 if is_classifier(model) else np.exp(y / 4))
    grid = X[:30].repeat(50, axis=0)
    grid[:, 1] = np.tile(np.linspace(-3, 3, 50), 30)
    increments = direction * np.diff(predict_proba_or_values(model, grid).reshape(30, 50, -1)[..., -1])
    assert increments.min() >= -1e-12
    assert increments.max() > 0


def test_balanced_sampling_draws_equal_class_counts():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(2000, 4))
    y = rng.random(2000) < 0.1
    model = make_forest(RandomForestClassifier, balanced_sampling=True).fit(X, y)
    assert {tuple(np.bincount(y[rows])) for rows in model.estimators_samples_} == {(y.sum(), y.sum())}


def test_group_bootstrap_keeps_similar_rows_from_inflating_oob_score():
    rng = np.random.default_rng(0)
    groups = np.arange(200).repeat(4)
    X = rng.normal(size=(200, 4))[groups] + rng.normal(0, 1e-6, (800, 4))
    y = rng.integers(0, 2, 200)[groups]
    model = make_forest(RandomForestClassifier, oob_score=True)
    assert model.fit(X, y).oob_score_ > 0.95
    assert model.fit(X, y, groups=groups.astype(str)).oob_score_ < 0.6
    for rows in model.estimators_samples_:
        counts_by_group = np.bincount(rows, minlength=800).reshape(200, 4)
        assert not np.ptp(counts_by_group, axis=1).any()


def test_copied_rows_do_not_inflate_oob_score_or_narrow_intervals():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(4000, 4))
    y = rng.normal(size=4000)
    rows = np.arange(1000).repeat(rng.integers(1, 6, 1000))
    model = make_forest(RandomForestRegressor, n_estimators=100, oob_score=True).fit(X[rows], y[rows])
    assert model.oob_score_ < 0.05
    lower, upper = model.predict_interval(X[1000:]).T
    assert ((lower <= y[1000:]) & (y[1000:] <= upper)).mean() == pytest.approx(0.9, abs=0.03)


def test_high_cardinality_noise_category_has_low_importance():
    X, y = make_numeric_data(500)
    X[:, 3] = np.random.default_rng(1).integers(0, 100, 500)
    assert make_forest(RandomForestRegressor, categorical_features=[3]).fit(X, y).feature_importances_[3] < 0.05


@parametrize_forests
@pytest.mark.parametrize("n_targets", [1, 2])
def test_out_of_bag_results_match_reference(forest_class, n_targets):
    X, y = make_dataset(forest_class)
    if n_targets == 2:
        y = np.column_stack([y, y[::-1]])
    weights = np.random.default_rng(0).integers(0, 3, 300)
    model = make_forest(forest_class, n_estimators=60, bootstrap=True, oob_score=True)
    is_classification = is_classifier(model)
    if is_classification:
        model.set_params(class_weight=[{0: 9}] * n_targets)
    model.fit(X, y, weights)

    Y = y.reshape(300, -1)
    sums = 0  # becomes an array of shape (rows, classes or 1, targets)
    tree_counts = np.zeros(300)
    expected_curve = []
    for member, rows in zip(model, model.estimators_samples_, strict=True):
        is_out_of_bag = ~np.isin(np.arange(300), rows)
        outputs = predict_proba_or_values(member, X)
        outputs = np.dstack(outputs) if isinstance(outputs, list) else outputs.reshape(300, -1, n_targets)
        sums += outputs * is_out_of_bag[:, None, None]
        tree_counts += is_out_of_bag
        means = sums / tree_counts.clip(1)[:, None, None]
        errors = sums.argmax(axis=1) != Y if is_classification else (means[:, 0] - Y) ** 2
        expected_curve.append(np.average(errors.mean(axis=1), weights=weights * (tree_counts > 0)))
    assert_allclose(model.oob_error_curve_, expected_curve)
    assert_allclose(model.oob_decision_function_ if is_classification else model.oob_prediction_, means.squeeze())
    if is_classification:
        expected_score = np.average((sums.argmax(axis=1) == Y).all(axis=1), weights=weights)
    else:
        expected_score = r2_score(Y, means[:, 0], sample_weight=weights)
    assert model.oob_score_ == pytest.approx(expected_score)


def test_row_in_every_sample_has_nan_out_of_bag_prediction():
    with pytest.warns(UserWarning, match="in every member's sample"):
        model = make_forest(RandomForestRegressor, n_estimators=1, oob_score=True).fit(*make_numeric_data(50))
    assert_array_equal(np.flatnonzero(np.isnan(model.oob_prediction_)), np.unique(model.estimators_samples_[0]))


@pytest.mark.parametrize("forest_class", [RandomForestClassifier, RandomForestRegressor])
def test_auto_n_estimators_stops_after_error_converges(forest_class):
    X, y = make_dataset(forest_class)
    X_test, y_test = make_dataset(forest_class, 1000, 1)
    model = make_forest(forest_class, n_estimators="auto").fit(X, y)
    assert 64 <= model.n_estimators_ == len(model.oob_error_curve_) < 2048
    doubled_model = make_forest(forest_class, n_estimators=2 * model.n_estimators_).fit(X, y)
    truncated_model = doubled_model.cut(model.n_estimators_)
    assert_allclose(predict_proba_or_values(truncated_model, X), predict_proba_or_values(model, X))
    Y_test = np.eye(3)[y_test] if is_classifier(model) else y_test
    error = np.mean((predict_proba_or_values(model, X_test) - Y_test) ** 2)
    doubled_error = np.mean((predict_proba_or_values(doubled_model, X_test) - Y_test) ** 2)
    assert error < 1.02 * doubled_error


@parametrize_forests
def test_cut_and_warm_start_match_single_fit(forest_class, tmp_path):
    X, y = make_dataset(forest_class)
    small_model = make_forest(forest_class, n_estimators=25, bootstrap=True, oob_score=True).fit(X, y)
    large_model = make_forest(forest_class, n_estimators=35, bootstrap=True, oob_score=True).fit(X, y)
    truncated_model = large_model.cut(25)
    assert_array_equal(predict_proba_or_values(truncated_model, X), predict_proba_or_values(small_model, X))
    assert_array_equal(truncated_model.oob_error_curve_, small_model.oob_error_curve_)
    assert_array_equal(truncated_model.estimators_samples_, small_model.estimators_samples_)
    assert not hasattr(truncated_model, "oob_score_")
    truncated_model.save(tmp_path / "model")
    for model in small_model, boscage.load(tmp_path / "model"):
        model.set_params(warm_start=True, n_estimators=35).fit(X, y)
        assert_allclose(predict_proba_or_values(model, X), predict_proba_or_values(large_model, X))
        assert model.oob_score_ == pytest.approx(large_model.oob_score_)
    with pytest.warns(UserWarning, match="no new tree"):
        small_model.fit(X, y)


def test_warm_start_with_different_rows_or_sampling_rejects_oob_score():
    X, y = make_numeric_data(300)
    model = make_forest(RandomForestRegressor, warm_start=True).fit(X, y)
    with pytest.raises(ValueError, match="same rows"):
        model.set_params(n_estimators=30, oob_score=True).fit(X[::-1], y[::-1])
    with pytest.raises(ValueError, match="same rows"):
        model.set_params(max_samples=0.5).fit(X, y)
    model.set_params(oob_score=False).fit(X[:100], y[:100])
    assert [len(rows) for rows in model.estimators_samples_] == [300] * 25 + [50] * 5


@pytest.mark.parametrize("convert_input", [np.asarray, scipy.sparse.csr_array])
def test_permutation_importance_has_no_cardinality_bias(convert_input):
    rng = np.random.default_rng(0)
    X = np.column_stack([rng.integers(0, 2, (2000, 2)), rng.normal(size=2000)])
    y = X[:, 0] + rng.normal(size=2000)
    model = make_forest(RandomForestRegressor, oob_importance=True, min_samples_leaf=5).fit(convert_input(X), y)
    assert model.feature_importances_.argmax() == 2
    assert_allclose(model.oob_importances_, [0.5, 0, 0], atol=0.1)  # permuting changes half of the rows by 1


def test_impurity_importance_equals_fraction_of_variance():
    X = np.indices((2, 2, 2)).reshape(3, -1).T.repeat(10, axis=0)
    model = make_forest(ExtraTreesRegressor).fit(X, X @ [3.0, 1, 0])
    assert_allclose(model.feature_importances_, [0.9, 0.1, 0], atol=1e-5)


@pytest.mark.parametrize(
    ("forest_class", "bootstrap"),
    [(RandomForestRegressor, True), (ExtraTreesRegressor, True), (ExtraTreesRegressor, False)],
)
@pytest.mark.parametrize("min_samples_leaf", [1, 10])
def test_quantiles_and_intervals_have_nominal_coverage(forest_class, bootstrap, min_samples_leaf):
    rng = np.random.default_rng(0)
    X = rng.random((6000, 3))
    y = 3 * X[:, 0] + (0.2 + X[:, 1]) * rng.normal(size=6000)
    model = make_forest(forest_class, n_estimators=60, bootstrap=bootstrap, min_samples_leaf=min_samples_leaf)
    model.fit(X[:2000], y[:2000])
    X_test, y_test = X[2000:], y[2000:]

    quantiles = [0.05, 0.25, 0.5, 0.9]
    predictions = model.predict_quantiles(X_test, quantiles)
    assert np.diff(predictions).min() >= 0
    assert_allclose((y_test[:, None] <= predictions).mean(axis=0), quantiles, atol=0.035)

    lower, upper = (model.predict_interval(X_test) if bootstrap else model.predict_quantiles(X_test, [0.05, 0.95])).T
    assert ((lower <= y_test) & (y_test <= upper)).mean() == pytest.approx(0.9, abs=0.03 if bootstrap else 0.04)
    widths = upper - lower
    assert widths[X_test[:, 1] > 0.7].mean() > 1.5 * widths[X_test[:, 1] < 0.3].mean()
    assert model.cut(30).predict_quantiles(X_test[:5], 0.5).shape == (5,)


@pytest.mark.parametrize("forest_class", [RandomForestRegressor, ExtraTreesRegressor])
@pytest.mark.parametrize("n_rows", [150, 1500])
def test_interval_on_one_column_has_nominal_coverage(forest_class, n_rows):
    rng = np.random.default_rng(1)
    X = rng.normal(size=(n_rows + 3000, 1))
    y = X[:, 0] + rng.normal(size=len(X))
    model = make_forest(forest_class, n_estimators=100, bootstrap=True).fit(X[:n_rows], y[:n_rows])
    lower, upper = model.predict_interval(X[n_rows:], 0.8).T
    assert ((lower <= y[n_rows:]) & (y[n_rows:] <= upper)).mean() == pytest.approx(0.8, abs=0.06)


def test_interval_without_calibration_raises():
    X, y = make_numeric_data(200)
    calibrated_model = make_forest(RandomForestRegressor).fit(X, y)
    for model in (
        make_forest(ExtraTreesRegressor).fit(X, y),
        make_forest(ExtraTreesRegressor).fit(X[:4], [0, 0, 0, 1]),  # exactly half of the pairs of targets tie
        make_forest(RandomForestRegressor).fit(X[:10], y[:10]),
        calibrated_model.cut(3),
    ):
        with pytest.raises(ValueError, match="bootstrap=True"):
            model.predict_interval(X)
    with pytest.raises(ValueError, match=r"at most 0\.99"):
        calibrated_model.predict_interval(X, 0.999)


def test_warm_start_calibrates_intervals_with_all_trees():
    X, y = make_numeric_data(200)
    model = make_forest(RandomForestRegressor, warm_start=True).fit(X, y).set_params(n_estimators=26).fit(X, y)
    expected = make_forest(RandomForestRegressor, n_estimators=26).fit(X, y).predict_interval(X)
    assert_array_equal(model.predict_interval(X), expected)


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("n_columns", [1, 2])
def test_forest_follows_long_tail(sign, n_columns):
    rng = np.random.default_rng(2)
    X = sign * rng.pareto(1.5, (8000, n_columns))
    model = make_forest(RandomForestRegressor).fit(X, X[:, 0])
    X_tail = X[np.argsort(sign * X[:, 0])[[-30, -15, -8]]]
    assert_allclose(model.predict(X_tail), X_tail[:, 0], rtol=0.25)


def test_tied_targets_do_not_widen_quantiles():
    rng = np.random.default_rng(0)
    X = rng.random((2000, 10))
    model = make_forest(ExtraTreesRegressor, n_estimators=60).fit(X[:1000], rng.random(1000) < 0.1)
    assert model.predict_quantiles(X[1000:], 0.7).mean() < 0.1


def test_feature_pairs_are_sampled_uniformly():
    X = np.indices((2,) * 6).reshape(6, -1).T
    y = X @ 4.0 ** np.arange(6)  # each column has a larger gain than those before it
    model = make_forest(RandomForestRegressor, n_estimators=600, max_features=2, max_depth=1, bootstrap=False)
    root_features = model.fit(X, y).trees_.splits["feature"]
    assert_allclose(np.bincount(root_features, minlength=6) / 600, np.arange(6) / 15, atol=0.05)


def test_path_length_grows_logarithmically_with_row_count():
    def compute_mean_path_length(n_rows):
        X, y = make_numeric_data(n_rows)
        paths, _ = make_forest(RandomForestRegressor, n_estimators=3).fit(X, y).decision_path(X)
        return paths.sum() / n_rows / 3

    assert 1 < compute_mean_path_length(4096) / compute_mean_path_length(64) < 2.5


@pytest.mark.parametrize("ensemble_class", [boscage.BaggingRegressor, RandomForestRegressor])
def test_bagging_reduces_variance_and_keeps_bias_low(ensemble_class):
    rng = np.random.default_rng(0)
    grid = np.linspace(0, 6, 100)[:, None]
    datasets = [(X, np.sin(X[:, 0]) + rng.normal(0, 0.5, 100)) for X in rng.uniform(0, 6, (30, 100, 1))]
    tree_predictions, ensemble_predictions = (
        np.array([model.fit(X, y).predict(grid) for X, y in datasets])
        for model in (boscage.DecisionTreeRegressor(), make_forest(ensemble_class))
    )
    assert ensemble_predictions.var(axis=0).mean() < 0.6 * tree_predictions.var(axis=0).mean()
    for predictions in tree_predictions, ensemble_predictions:
        squared_bias = np.mean((predictions.mean(axis=0) - np.sin(grid[:, 0])) ** 2)
        assert squared_bias < 0.02


@parametrize_forests
def test_model_file_and_pickle_preserve_predictions_and_attributes(forest_class, tmp_path):
    X, y = make_dataset(forest_class)
    model = make_forest(forest_class, bootstrap=True, oob_score=True, oob_importance=True, min_samples_leaf=2).fit(X, y)
    model.save(tmp_path / "forest")
    model[3].save(tmp_path / "tree")
    assert boscage.load(tmp_path / "tree").export_text() == model[3].export_text()
    loaded = boscage.load(tmp_path / "forest")
    unpickled = pickle.loads(pickle.dumps(model))
    assert_array_equal(unpickled.estimators_samples_, model.estimators_samples_)
    assert not hasattr(loaded, "estimators_samples_")
    for restored in loaded, unpickled:
        assert_array_equal(predict_proba_or_values(restored, X), predict_proba_or_values(model, X))
        for name in "oob_score_", "oob_error_curve_", "oob_importances_", "feature_importances_":
            assert_array_equal(getattr(restored, name), getattr(model, name))
        if not is_classifier(model):
            assert_array_equal(restored.predict_interval(X), model.predict_interval(X))


@pytest.mark.parametrize(
    ("forest_class", "attribute", "value"),
    [
        (RandomForestClassifier, "classes_", np.arange(2)),
        (RandomForestClassifier, "classes_", []),
        (RandomForestClassifier, "seed_", "seven"),
        (RandomForestRegressor, "trees_", None),
        (RandomForestRegressor, "_leaf_samples", (np.zeros(1, np.uint8), np.empty(0))),
        (RandomForestRegressor, "_quantile_calibration", (np.zeros(3), 1.0)),
        (RandomForestRegressor, "_target_range", (0.0, np.nan)),
    ],
)
def test_load_rejects_inconsistent_state(forest_class, attribute, value, tmp_path, monkeypatch):
    monkeypatch.setattr("boscage.formats.model_file.prune_categories", lambda model: model)  # it validates too
    model = make_forest(forest_class, n_estimators=2).fit(*make_dataset(forest_class))
    setattr(model, attribute, value)
    model.save(tmp_path / "model")
    with pytest.raises(boscage.ModelFileError):
        boscage.load(tmp_path / "model")


@parametrize_forests
def test_failure_in_last_step_of_fit_leaves_model_unchanged(forest_class):
    X, y = make_dataset(forest_class)
    for model in make_forest(forest_class), make_forest(forest_class, bootstrap=True, oob_score=True).fit(X, y):
        model.set_params(bootstrap=True, oob_score=lambda *_: 1 / 0)
        original_attributes = dict(vars(model))
        with pytest.raises(ZeroDivisionError):
            model.fit(X[:100], y[:100])
        assert vars(model).keys() == original_attributes.keys()
        assert all(vars(model)[name] is value for name, value in original_attributes.items())


@pytest.mark.parametrize(
    ("forest_class", "params", "message_pattern"),
    [
        (ExtraTreesClassifier, {"oob_score": True}, "needs bootstrap"),
        (ExtraTreesClassifier, {"n_estimators": "auto"}, "needs bootstrap"),
        (ExtraTreesClassifier, {"n_thresholds": 0}, "n_thresholds"),
        (RandomForestClassifier, {"monotonic_cst": {"a": 1}}, "two classes"),
        (RandomForestClassifier, {"class_weight": "even"}, "class_weight"),
        (RandomForestRegressor, {"criterion": "absolute_error"}, "criterion"),
        (RandomForestRegressor, {"criterion": "poisson"}, "0 or more"),
        (RandomForestRegressor, {"max_split_samples": 5, "min_samples_leaf": 3}, "twice"),
    ],
)
def test_invalid_or_ineffective_parameter_raises(forest_class, params, message_pattern):
    with pytest.raises(ValueError, match=message_pattern):
        make_forest(forest_class, **params).fit(*make_dataset(forest_class))
