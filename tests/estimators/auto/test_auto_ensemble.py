"""End-to-end tests of the automatic ensemble. A few use the full portfolio, and the rest a subset for speed."""

import copy
import signal
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cache, partial

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import metrics
from sklearn.model_selection import TimeSeriesSplit
from sklearn.utils.estimator_checks import parametrize_with_checks
from support.training_data import make_numeric_data, predict_proba_or_values
from threadpoolctl import threadpool_info, threadpool_limits

import boscage
from boscage import AutoEnsembleClassifier, AutoEnsembleRegressor
from boscage.diagnostics import bias_variance, contributions, diversity, error_by_members, importances
from boscage.estimators.auto import estimators
from boscage.estimators.auto.candidate import Candidate, FitContext
from boscage.estimators.auto.dense_learners import LinearLearner, MlpLearner
from boscage.estimators.auto.portfolio import build_portfolio
from boscage.estimators.auto.tree_learners import BoostingLearner, ForestLearner

SMALL_PORTFOLIO = {
    "linear": Candidate(LinearLearner()),
    "boosting": Candidate(BoostingLearner({"n_estimators": 30}, max_numeric_crosses=2, uses_categorical_crosses=True)),
    "network": Candidate(MlpLearner(hidden_layer_sizes=(8,), max_iterations=2), keeps_fold_models=True),
}
TASKS = ["multiclass", "skewed_regression"]

make_classifier = partial(AutoEnsembleClassifier, cv=2)
make_regressor = partial(AutoEnsembleRegressor, cv=2)


@pytest.fixture
def set_portfolio(monkeypatch):
    """Return a function that replaces the portfolio with a dict of candidates."""
    return lambda candidates: monkeypatch.setattr(estimators, "build_portfolio", lambda *_: candidates)


@pytest.fixture
def restrict_portfolio(monkeypatch):
    """Return a function that restricts the default portfolio to the candidate of one name."""
    return lambda name: monkeypatch.setattr(
        estimators, "build_portfolio", lambda data, metric: {name: build_portfolio(data, metric)[name]}
    )


@pytest.fixture
def small_portfolio(set_portfolio):
    set_portfolio(SMALL_PORTFOLIO)


@pytest.fixture
def blocking_function():
    """Yield a function that, like compilation, cannot be interrupted. It blocks until the test ends."""
    test_finished = threading.Event()

    def block_until_teardown(*_, **__):
        test_finished.wait()
        raise RuntimeError("raised after the deadline, so it must be ignored")

    yield block_until_teardown
    test_finished.set()


def generate_task_data(task, n_rows, seed=0):
    """Return a frame with missing values, text, dates and an empty column, and a target that is smooth in it."""
    rng = np.random.default_rng(seed)
    towns = rng.integers(60, size=n_rows)
    days = rng.integers(900, size=n_rows)
    X = pd.DataFrame(
        {
            "w[kg]": np.where(rng.random(n_rows) < 0.1, np.nan, rng.normal(size=n_rows)),
            "größe": rng.normal(size=n_rows),
            "plan": rng.choice(np.array(["free", "pro", None]), n_rows),
            "town": [f"town {number}" for number in towns],
            "joined": pd.Timestamp("2020-01-01") + pd.to_timedelta(days, "D"),
            "blank": np.nan,
        }
    )
    signal_values = X["w[kg]"].fillna(1) + X["größe"] + 2 * X.plan.isna() + 2 * (days % 7 < 2) + towns % 2
    latent = signal_values.to_numpy() + rng.normal(size=n_rows) / 4
    if task == "multiclass":
        return X, np.array(["low", "mid", "top"])[np.digitize(latent, [1, 3])]
    return X, np.exp(latent / 2)


@cache
def get_fitted_ensemble(task, n_jobs=1):
    """Return a shared ensemble with the full portfolio. Do not call it while the portfolio is patched."""
    make_model = make_classifier if task == "multiclass" else make_regressor
    return make_model(n_jobs=n_jobs).fit(*generate_task_data(task, 300))


@pytest.mark.parametrize(
    ("task", "booster_class", "metric"),
    [
        ("multiclass", boscage.GradientBoostingClassifier, metrics.log_loss),
        ("skewed_regression", boscage.GradientBoostingRegressor, metrics.mean_squared_error),
    ],
)
def test_ensemble_beats_default_booster_on_a_raw_frame_with_a_smooth_target(task, booster_class, metric):
    booster = booster_class(random_state=0).fit(*generate_task_data(task, 300))
    X_test, y_test = generate_task_data(task, 2000, seed=1)
    ensemble_loss = metric(y_test, predict_proba_or_values(get_fitted_ensemble(task), X_test))
    assert ensemble_loss < metric(y_test, predict_proba_or_values(booster, X_test))


@pytest.mark.parametrize("task", TASKS)
def test_leaderboard_is_consistent_with_members_and_predictions(task):
    model = get_fitted_ensemble(task)
    X, _ = generate_task_data(task, 50, seed=1)
    leaderboard = model.leaderboard_
    assert leaderboard["score"].is_sorted()
    assert (leaderboard["seconds"] > 0).all()
    assert {"boosting", "extra_trees", "random_forest", "linear", "kernel", "network"} < set(leaderboard["member"])
    assert model.validation_loss_ <= leaderboard.filter(member="boosting")["score"].item()
    weights = {name: weight for name, weight in leaderboard["member", "weight"].rows() if weight}
    assert list(weights) == list(model.named_estimators_)
    member_predictions = [member.predict_proba(X) for member in model.named_estimators_.values()]
    assert_allclose(np.average(member_predictions, 0, list(weights.values())), predict_proba_or_values(model, X))


@pytest.mark.parametrize("task", TASKS)
def test_diagnostics_use_the_members_and_their_weights(task):
    model = get_fitted_ensemble(task)
    X, y = generate_task_data(task, 200, seed=1)
    names = list(model.named_estimators_)
    predictions = model.predict(X)
    expected_error = np.mean(predictions != y) if task == "multiclass" else metrics.mean_squared_error(y, predictions)
    assert error_by_members(model, X, y)["error"][-1] == pytest.approx(expected_error)
    assert contributions(model, X, y)["member"].to_list() == names
    assert len(diversity(model, X, y)) == len(names) * (len(names) - 1) / 2 > 0
    column_importances = dict(importances(model, X, y)["column", "importance"].rows())
    assert column_importances["größe"] > column_importances["blank"] == 0


def test_bias_variance_decomposition_supports_the_ensemble(small_portfolio):
    X, y = make_numeric_data(120)
    decomposition = bias_variance(make_regressor(), X, y, n_rounds=2).row(0, named=True)
    assert 0 < decomposition["variance"] < decomposition["error"] < y.var()


@pytest.mark.parametrize("task", TASKS)
def test_model_file_loads_without_trusted_types_and_preserves_predictions_and_leaderboard(task, tmp_path):
    model = get_fitted_ensemble(task)
    X = generate_task_data(task, 50, seed=1)[0].assign(town="unseen")
    model.save(tmp_path / "model")
    loaded = boscage.load(tmp_path / "model")
    assert b"sklearn" not in (tmp_path / "model").read_bytes()
    assert_array_equal(predict_proba_or_values(loaded, X.iloc[:, ::-1]), predict_proba_or_values(model, X))
    assert loaded.leaderboard_.equals(model.leaderboard_)
    for name, member in loaded.named_estimators_.items():
        assert_array_equal(member.predict(X), model.named_estimators_[name].predict(X))
    with pytest.raises(ValueError, match="town"):
        loaded.predict(X.drop(columns="town"))


@pytest.mark.parametrize("name", SMALL_PORTFOLIO)
def test_load_rejects_members_fitted_on_other_columns(name, set_portfolio, tmp_path):
    set_portfolio({name: SMALL_PORTFOLIO[name]})
    X, y = make_numeric_data(60)
    model = make_regressor().fit(X[:, :2], y)
    model.named_estimators_ = make_regressor().fit(X, y).named_estimators_
    model.save(tmp_path / "model")
    with pytest.raises(boscage.ModelFileError, match=r"a member's .* columns"):
        boscage.load(tmp_path / "model")


def replace_encoder_fields(network, **fields):
    return replace(network, encoder=replace(network.encoder, **fields))


@pytest.mark.parametrize(
    "corrupt_network",
    [
        lambda network: replace(network, bounds=network.bounds[::-1]),
        lambda network: replace(network, landmarks=network.landmarks * np.nan),
        lambda network: replace_encoder_fields(network, feature_types=network.encoder.feature_types + 4),
        lambda network: replace_encoder_fields(network, scales=network.encoder.scales * 0),
    ],
    ids=["reversed bounds", "NaN landmarks", "unknown feature types", "zero scales"],
)
def test_load_rejects_an_invalid_network(corrupt_network, set_portfolio, tmp_path):
    set_portfolio({"kernel": Candidate(LinearLearner(landmark_count=5))})
    model = make_regressor().fit(*make_numeric_data(40))
    parts = model.named_estimators_["kernel"].models
    network, class_indices = parts[0]
    parts[0] = corrupt_network(network), class_indices
    model.save(tmp_path / "model")
    with pytest.raises(boscage.ModelFileError, match="a member"):
        boscage.load(tmp_path / "model")


def test_result_is_independent_of_n_jobs(monkeypatch):
    monkeypatch.setattr("boscage.parallel.thread_pool.count_usable_cores", lambda: 8)
    serial = get_fitted_ensemble("multiclass")
    parallel = get_fitted_ensemble("multiclass", n_jobs=3)
    X, _ = generate_task_data("multiclass", 50, seed=1)
    assert serial.leaderboard_.drop("seconds").equals(parallel.leaderboard_.drop("seconds"))
    assert_array_equal(serial.predict_proba(X), parallel.predict_proba(X))


def test_learners_use_one_blas_thread_even_if_the_caller_set_a_limit(set_portfolio):
    thread_counts = set()

    def record_blas_threads(context, request):
        thread_counts.update(library["num_threads"] for library in threadpool_info() if library["user_api"] == "blas")
        return LinearLearner()(context, request)

    set_portfolio({"linear": Candidate(record_blas_threads)})
    with threadpool_limits(2, "blas"):
        make_regressor().fit(*make_numeric_data(40))
    assert thread_counts == {1}


@pytest.mark.parametrize("y", [[0] * 5 + [1], [0, 1, 0, 1, 2]])
def test_every_candidate_handles_tiny_tables_and_single_row_classes(y):
    X = pd.DataFrame({"x": np.array(y, float), "constant": 1, "id": map(str, range(len(y)))})
    model = make_classifier().fit(X, y)
    probabilities = model.predict_proba(X)
    assert model.leaderboard_["score"].is_finite().all()
    assert probabilities.shape == (len(y), len(set(y)))
    assert probabilities.min() > 0
    assert_allclose(probabilities.sum(axis=1), 1)


def test_constant_target_is_predicted():
    assert_allclose(make_regressor().fit([[1.0]] * 3, [7.0] * 3).predict([[0.0], [np.nan]]), 7)


def test_log_link_booster_handles_a_fold_with_all_zero_targets():
    X = np.arange(40.0)[:, None]
    y = np.repeat([0.0, 5], [36, 4])
    leaderboard = make_regressor(cv=TimeSeriesSplit(2)).fit(X, y).leaderboard_
    assert leaderboard.filter(member="boosting_log_link")["score"].item() == pytest.approx(4 * 25 / 26)


def test_large_targets_do_not_inflate_small_predictions_under_a_log_link(set_portfolio):
    set_portfolio({"extra_trees": Candidate(ForestLearner("ExtraTrees", min_samples_leaf=1))})
    X = np.repeat([[0.0], [1]], 20, axis=0)
    y = np.repeat([1, 1e12], 20)
    assert_allclose(make_regressor(loss="gamma").fit(X, y).predict(X[:1]), 1, rtol=1e-3)


@pytest.mark.parametrize(
    "learner",
    [LinearLearner(), LinearLearner(allows_log_link=True), MlpLearner(allows_log_link=True, max_iterations=2)],
)
def test_predictions_are_bounded_far_outside_the_training_range(learner, set_portfolio):
    set_portfolio({"member": Candidate(learner)})
    X, log_y = make_numeric_data(100, 3)
    y = np.exp(log_y)
    extreme_rows = np.repeat([[1e300], [-1e300], [np.inf], [-np.inf]], 3, axis=1)
    predictions = make_regressor().fit(X, y).predict(extreme_rows)
    assert ((predictions >= 0) & (predictions <= 2 * y.max())).all()


def generate_solver_warning_cases():
    """Yield fits on which scikit-learn's linear solvers would warn."""
    rng = np.random.default_rng(0)
    X = rng.random((12_000, 4)).repeat(6, axis=1)
    X[:, 0] += 0.01 * rng.random(12_000)
    yield pytest.param(make_classifier(), X[:44], np.arange(44) % 14, id="nearly as many classes as rows")
    yield pytest.param(make_regressor(), X, X[:, 0] - X[:, 1], id="nearly collinear columns")
    yield pytest.param(make_regressor(), X[:40], np.repeat([0.3, 0.1 + 0.2], 20), id="target constant up to rounding")


@pytest.mark.parametrize(("model", "X", "y"), list(generate_solver_warning_cases()))
def test_solver_warnings_are_suppressed(model, X, y, restrict_portfolio, recwarn):
    restrict_portfolio("linear")
    model.fit(X, y)
    assert not recwarn.list


def test_overlapping_fits_restore_the_warning_filters(set_portfolio):
    started = [threading.Event(), threading.Event()]
    may_finish = [threading.Event(), threading.Event()]

    def fit_when_released(context, request):
        fit_index = context.train_data.X.table.n_columns - 3
        started[fit_index].set()
        may_finish[fit_index].wait()
        return LinearLearner()(context, request)

    set_portfolio({"linear": Candidate(fit_when_released)})
    original_filters = list(warnings.filters)
    futures = []
    with ThreadPoolExecutor(2) as pool:
        for fit_index in 0, 1:
            futures.append(pool.submit(make_regressor().fit, *make_numeric_data(40, 3 + fit_index)))
            started[fit_index].wait(60)
        for fit_index in 0, 1:  # first in, first out, so the two fits do not nest
            may_finish[fit_index].set()
            futures[fit_index].exception()
    assert [future.result().n_features_in_ for future in futures] == [3, 4]
    assert warnings.filters == original_filters


@pytest.mark.parametrize("n_columns", [8, 600])
def test_sparse_and_dense_inputs_give_equal_predictions(n_columns, small_portfolio):
    X, y = make_numeric_data(80, n_columns)
    X[np.abs(X) < np.where(np.arange(n_columns) < 3, 0.3, 2)] = 0
    matrices = X, scipy.sparse.csr_array(X)
    models = [make_regressor().fit(matrix, y) for matrix in matrices]
    predictions = [model.predict(matrix) for model in models for matrix in matrices]
    assert_array_equal(predictions, predictions[:1] * 4)


@pytest.mark.parametrize(
    "learner", [BoostingLearner({"n_estimators": 20}), ForestLearner("ExtraTrees", min_samples_leaf=2)]
)
def test_tree_learners_read_only_the_top_ranked_columns_of_a_wide_table(learner, set_portfolio, tmp_path):
    set_portfolio({"member": Candidate(learner)})
    y = np.arange(200) % 2
    X = scipy.sparse.random_array((200, 1100), density=0.01, rng=0).tolil()
    X[:, [1050]] = y[:, None]
    make_classifier().fit(X.tocsr(), y).save(tmp_path / "model")
    model = boscage.load(tmp_path / "model")
    tree_model, _ = model.named_estimators_["member"].models[0]
    assert tree_model.estimator.n_features_in_ == 256
    assert model.score(X.tocsr(), y) == 1


@pytest.mark.parametrize(("n_columns", "expected_fold_count"), [(900, 3), (1100, 1)])
def test_weak_baseline_is_eliminated_only_on_a_wide_table(n_columns, expected_fold_count, set_portfolio):
    set_portfolio({"linear": SMALL_PORTFOLIO["linear"], "boosting": Candidate(BoostingLearner({"n_estimators": 1}))})
    X = scipy.sparse.random_array((6000, n_columns), density=0.01, rng=0).tocsr()
    model = make_regressor(cv=3).fit(X, X @ np.random.default_rng(0).normal(size=n_columns))
    assert model.leaderboard_["member", "folds"].rows() == [("linear", 3), ("boosting", expected_fold_count)]


def test_linear_learner_uses_every_column_of_a_wide_sparse_table(set_portfolio):
    set_portfolio({"linear": SMALL_PORTFOLIO["linear"]})
    rng = np.random.default_rng(0)
    X = scipy.sparse.csr_array(rng.random((5000, 1500)) < 0.01, dtype=float)
    y = X @ rng.normal(size=1500)
    assert make_regressor().fit(X[:4500], y[:4500]).score(X[4500:], y[4500:]) > 0.95


def test_fit_is_invariant_to_zero_weight_rows_and_to_the_scale_of_the_weights(small_portfolio):
    X, y = make_numeric_data(120)
    weights = np.arange(120) % 3.0
    has_weight = weights > 0
    expected = make_regressor().fit(X[has_weight], y[has_weight], weights[has_weight]).predict(X)
    assert_array_equal(make_regressor().fit(X, np.where(has_weight, y, 1e6), weights / 1024).predict(X), expected)


@pytest.mark.parametrize("name", ["linear", "boosting", "network", "kernel", "extra_trees"])
def test_every_learner_uses_sample_weight(name, restrict_portfolio):
    restrict_portfolio(name)
    X = np.zeros((200, 1))
    y = np.arange(200) % 2
    assert_allclose(make_classifier().fit(X, y, 1 + 8 * y).predict_proba(X[:1]), [[0.1, 0.9]], atol=0.06)


@pytest.mark.parametrize(("loss", "degree"), [("squared_error", 2), ("huber", 2), ("poisson", 1), ("tweedie", 0.5)])
def test_tiny_targets_are_scored_and_saved_in_their_original_scale(loss, degree, set_portfolio, tmp_path):
    set_portfolio({"linear": SMALL_PORTFOLIO["linear"]})
    X, y = make_numeric_data(60)
    y = np.exp(y / 4)
    scale = 2.0**-300
    unscaled_model = make_regressor(loss=loss).fit(X, y)
    scaled_model = make_regressor(loss=loss).fit(X, y * scale)
    assert scaled_model.validation_loss_ / scale**degree == pytest.approx(unscaled_model.validation_loss_, rel=1e-4)
    scaled_model.save(tmp_path / "model")
    assert_allclose(boscage.load(tmp_path / "model").predict(X) / scale, unscaled_model.predict(X), rtol=1e-4)


def test_groups_prevent_leakage_of_a_per_group_target(small_portfolio):
    groups = np.arange(3000) % 100
    X = pd.DataFrame({"group_id": groups.astype(str)})
    y = np.random.default_rng(0).normal(size=100)[groups]
    assert make_regressor().fit(X, y).validation_loss_ < 0.6 * y.var()
    assert make_regressor().fit(X, y, groups=groups).validation_loss_ > 0.95 * y.var()


def test_time_series_folds_score_future_rows_and_the_refit_uses_the_latest_rows(set_portfolio, tmp_path):
    set_portfolio({"boosting": Candidate(BoostingLearner())})
    X = np.arange(120.0)[:, None]
    y = np.repeat([0.0, 1, 2, 3], 30)
    model = make_regressor(cv=TimeSeriesSplit(3)).fit(X, y)
    assert model.validation_loss_ > 0.99
    model.save(tmp_path / "model")
    assert boscage.load(tmp_path / "model").predict(X[-1:]) > 2.5


@pytest.mark.parametrize(
    ("parameters", "metric"),
    [
        ({"loss": "absolute_error"}, metrics.mean_absolute_error),
        ({"loss": "poisson"}, metrics.mean_poisson_deviance),
        ({"loss": "gamma"}, metrics.mean_gamma_deviance),
        ({"loss": "tweedie", "power": 1.2}, partial(metrics.mean_tweedie_deviance, power=1.2)),
        ({"loss": "quantile", "quantile": 0.8}, partial(metrics.mean_pinball_loss, alpha=0.8)),
    ],
)
def test_validation_loss_matches_scikit_learn_metric_on_the_test_rows(parameters, metric, set_portfolio):
    set_portfolio({"network": SMALL_PORTFOLIO["network"]})
    X, y = make_numeric_data(100)
    y = np.exp(y / 4)
    rows = np.arange(100)
    model = make_regressor(**parameters, cv=[(rows[:80], rows[80:])]).fit(X, y)
    member = model.named_estimators_["network"]
    fold_predictions = replace(member, models=member.models[-1:]).predict(X[80:])
    assert model.validation_loss_ == pytest.approx(metric(y[80:], fold_predictions))


def test_quantile_predictions_have_nominal_coverage():
    X, y = make_numeric_data(3000, 3)
    model = make_regressor(loss="quantile", quantile=0.8).fit(X[:600], y[:600])
    assert (y[600:] > model.predict(X[600:])).mean() == pytest.approx(0.2, abs=0.08)


def test_huber_loss_is_robust_to_outliers(small_portfolio):
    X, y = make_numeric_data(300)
    y_with_outliers = np.where(np.arange(300) % 30, y, 1e4)
    huber_error, squared_loss_error = (
        np.abs(make_regressor(loss=loss).fit(X, y_with_outliers).predict(X) - y).mean()
        for loss in ("huber", "squared_error")
    )
    assert huber_error < y.std() < squared_loss_error / 10


def test_timeout_keeps_the_completed_candidates(small_portfolio, blocking_function, monkeypatch):
    monkeypatch.setattr(FitContext, "fit_booster", blocking_function)
    X, y = make_numeric_data(100)
    with pytest.warns(UserWarning, match="No booster could finish within time_limit=2"):
        model = make_regressor(time_limit=2).fit(X, y)
    assert model.leaderboard_["member", "weight", "folds"].rows() == [
        ("linear", 1, 1),
        ("boosting", 0, 0),
        ("network", 0, 0),
    ]
    assert model.score(X, y) > 0.5


def test_timeout_without_a_result_raises_and_leaves_the_model_unchanged(set_portfolio, blocking_function):
    model = copy.copy(get_fitted_ensemble("skewed_regression"))
    set_portfolio({"linear": Candidate(blocking_function)})
    with pytest.raises(TimeoutError, match=r"time_limit=0\.1"):
        model.set_params(time_limit=0.1).fit(*make_numeric_data(100))
    assert model.n_features_in_ == 6


def test_keyboard_interrupt_cancels_the_search_and_leaves_the_model_unchanged(set_portfolio):
    model = copy.copy(get_fitted_ensemble("skewed_regression"))
    learner_threads = []

    def interrupt_and_poll(context, request):
        learner_threads.append(threading.current_thread())
        signal.raise_signal(signal.SIGINT)
        while not request.is_past_deadline():
            threading.Event().wait(0.01)

    set_portfolio({"linear": Candidate(interrupt_and_poll)})
    with pytest.raises(KeyboardInterrupt):
        model.fit(*make_numeric_data(40))
    learner_threads[0].join(60)
    assert not learner_threads[0].is_alive()
    assert model.n_features_in_ == 6


def test_non_binding_time_limit_does_not_change_the_model(small_portfolio):
    X, y = make_numeric_data(100)
    assert_array_equal(make_regressor(time_limit=1e6).fit(X, y).predict(X), make_regressor().fit(X, y).predict(X))


def test_progress_outside_a_terminal_is_shown_only_if_verbose(small_portfolio, capsys):
    make_regressor().fit(*make_numeric_data(40))
    assert capsys.readouterr() == ("", "")
    make_regressor(verbose=True).fit(*make_numeric_data(40))
    assert "Fitting" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("model", "y", "message"),
    [
        (make_regressor(time_limit=0), [1, 2, 3], "time_limit must be"),
        (make_regressor(cv=1), [1, 2, 3], "cv must be"),
        (make_regressor(loss="mape"), [1, 2, 3], "AutoEnsembleRegressor's loss must be"),
        (make_regressor(power=1.5), [1, 2, 3], r"power=1\.5 applies only"),
        (make_regressor(loss="poisson"), [1, -2, 3], "row 1 has -2"),
        (make_regressor(), [1, np.nan, 3], "y contains NaN"),
        (make_classifier(), [1, 1, 1], "only one class"),
        (make_classifier(), [1, 2, 3], "too few rows of each class"),
    ],
)
def test_invalid_argument_raises_a_specific_error(model, y, message):
    with pytest.raises(ValueError, match=message):
        model.fit([[0], [1], [2]], y)


@parametrize_with_checks(
    [make_classifier(), make_regressor()],
    expected_failed_checks=lambda _: {
        f"check_sample_weight_equivalence_on_{layout}_data": "repeating rows changes the folds"
        for layout in ("dense", "sparse")
    },
)
def test_scikit_learn_estimator_checks(estimator, check, set_portfolio):
    set_portfolio({"boosting": Candidate(BoostingLearner({"n_estimators": 5})), "linear": SMALL_PORTFOLIO["linear"]})
    check(estimator)
