"""Compare the time of the public prediction methods with LightGBM, XGBoost, CatBoost, ONNX Runtime and scikit-learn."""

import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import partial

import catboost
import lightgbm
import numpy as np
import onnxruntime
import pandas as pd
import polars as pl
import xgboost
from datasets import TrainTestSplit, create_estimator, make_synthetic_split, select_datasets
from measuring import compute_loss, get_predict_method, measure_min_times, print_header, print_row, time_call
from sklearn import ensemble

import boscage

BASELINES = "LightGBM", "XGBoost", "CatBoost", "ONNX Runtime", "scikit-learn"
TRAINING_ROWS = 20_000
TEST_ROWS = 100_000
REDUCED_TRAINING_ROWS = 5000  # for models that a baseline library fits slowly
LOSS_ROWS = 10_000
MAX_BATCH_COUNT = 100
CATBOOST_DEPTH = 6
CATBOOST_INPUT_FORMATS = ("strings", "objects", "Polars strings")
MIN_SAMPLE_SECONDS = 0.01
SPIN_WAIT_SECONDS = 0.03

make_numeric_split = partial(make_synthetic_split, TRAINING_ROWS, n_test_rows=TEST_ROWS)


@dataclass
class PredictionCase:
    """Fitted models by library name, with Boscage's first, and the inputs on which to time them."""

    split: TrainTestSplit
    models: dict
    batch_sizes: tuple = (1, TEST_ROWS)
    # Functions that convert a batch to another input format, or return None if the format does not apply to it.
    # A baseline that does not accept the format keeps its time for the original batch.
    input_converters: dict = field(default_factory=dict)


def create_booster_case(split, n_trees=100, n_leaves=63, min_leaf_rows=20, **case_fields):
    """Fit a booster of the same size with each library. CatBoost is omitted where it cannot match the others."""
    create_booster = partial(create_estimator, split=split, n_estimators=n_trees, learning_rate=0.1)
    categorical_columns = [name for name, dtype in getattr(split.X, "dtypes", {}).items() if dtype == "category"]
    models = {
        "Boscage": create_booster(
            boscage, "GradientBoosting", max_leaf_nodes=n_leaves, min_samples_leaf=min_leaf_rows, early_stopping=False
        ),
        "LightGBM": create_booster(lightgbm, "LGBM", num_leaves=n_leaves, min_child_samples=min_leaf_rows, verbose=-1),
        "XGBoost": create_booster(
            xgboost, "XGB", max_leaves=n_leaves, max_depth=0, grow_policy="lossguide", enable_categorical=True
        ),
    }
    # CatBoost rejects missing values in categorical columns.
    has_missing_categories = bool(categorical_columns) and split.X[categorical_columns].isna().any(axis=None)
    if n_leaves <= 2**CATBOOST_DEPTH and not has_missing_categories:
        parameters = {"depth": CATBOOST_DEPTH, "cat_features": categorical_columns}
        models["CatBoost"] = create_booster(catboost, "CatBoost", **parameters, verbose=0, allow_writing_files=False)
    return PredictionCase(split, {name: model.fit(split.X, split.y) for name, model in models.items()}, **case_fields)


def create_sklearn_case(family, n_classes=2, **parameters):
    """Fit the estimator of `family` from Boscage and from scikit-learn, with equal parameters."""
    split = make_numeric_split(n_classes=n_classes)
    models = {
        "Boscage": create_estimator(boscage, family, split, **parameters, random_state=0),
        "scikit-learn": create_estimator(ensemble, family, split, **parameters, random_state=0),
    }
    if family != "AdaBoost":
        models["scikit-learn"].set_params(n_jobs=-1)
    rows = slice(TRAINING_ROWS if family in ("RandomForest", "ExtraTrees") else REDUCED_TRAINING_ROWS)
    return PredictionCase(split, {name: model.fit(split.X[rows], split.y[rows]) for name, model in models.items()})


def make_categorical_split():
    """Generate eight numeric columns and eight categorical columns with 3 to 300 string categories."""
    split = make_numeric_split()
    frame = pd.DataFrame(np.vstack([split.X, split.X_test])[:, :16]).add_prefix("f")
    for name, n_categories in zip(frame.columns[::2], (3, 5, 8, 12, 20, 40, 100, 300), strict=True):
        categories = [f"level {index}" for index in np.random.default_rng(0).permutation(n_categories)]
        frame[name] = pd.qcut(frame[name], n_categories, categories).cat.as_unordered()
    return replace(split, X=frame[:TRAINING_ROWS], X_test=frame[TRAINING_ROWS:])


def cast_categorical_columns(frame, dtype):
    return frame.astype(dict.fromkeys(frame.select_dtypes("category"), dtype))


TEXT_INPUT_CONVERTERS = {
    "strings": partial(cast_categorical_columns, dtype="str"),
    "objects": partial(cast_categorical_columns, dtype=object),
    "Polars strings": lambda frame: pl.from_pandas(cast_categorical_columns(frame, "str")),
    "dict": lambda frame: frame.iloc[0].to_dict() if len(frame) == 1 else None,
}


def create_default_parameter_case(split):
    """Fit each library's classifier with its default parameters, including its default number of trees.

    With these, Boscage also derives features from the high-cardinality columns.
    """
    categorical_columns = list(split.X.select_dtypes("category"))
    models = {
        "Boscage": boscage.GradientBoostingClassifier(random_state=0),
        "LightGBM": lightgbm.LGBMClassifier(verbose=-1),
        "XGBoost": xgboost.XGBClassifier(enable_categorical=True),
        "CatBoost": catboost.CatBoostClassifier(cat_features=categorical_columns, verbose=0, allow_writing_files=False),
    }
    rows = slice(REDUCED_TRAINING_ROWS)
    return PredictionCase(split, {name: model.fit(split.X[rows], split.y[rows]) for name, model in models.items()})


def create_wide_case():
    """Fit boosters that use at most 28 of 1,000 columns, because the others are constant in the training rows."""
    split = make_synthetic_split(5000, 1000, n_test_rows=20_000)
    split.X[:, 28:] = 0
    return create_booster_case(split, batch_sizes=(1, 20_000))


def create_skewed_case():
    """Fit boosters on log-normal columns."""
    split = make_numeric_split()
    split = replace(split, X=np.exp(2.0 * split.X), X_test=np.exp(2.0 * split.X_test))
    return create_booster_case(split, batch_sizes=(TEST_ROWS,))


def create_converted_case():
    """Fit boosters, and replace Boscage's with the converted LightGBM model."""
    case = create_booster_case(make_numeric_split())
    return replace(case, models=case.models | {"Boscage": boscage.convert(case.models["LightGBM"])})


CASE_FACTORIES = {
    "trees_100": lambda: create_booster_case(make_numeric_split(), batch_sizes=(1, 10, 100, 1000, 10_000, TEST_ROWS)),
    "trees_300": lambda: create_booster_case(make_numeric_split(), n_trees=300, batch_sizes=(1,)),
    "trees_500": lambda: create_booster_case(make_numeric_split(), n_trees=500, batch_sizes=(TEST_ROWS,)),
    "text": lambda: create_booster_case(make_categorical_split(), input_converters=TEXT_INPUT_CONVERTERS),
    "text_defaults": lambda: create_default_parameter_case(make_categorical_split()),
    "leaves_1000": lambda: create_booster_case(
        make_numeric_split(n_classes=0), n_trees=50, n_leaves=1000, min_leaf_rows=5
    ),
    "classes_10": lambda: create_booster_case(make_numeric_split(n_classes=10), n_trees=30),
    "wide": create_wide_case,
    "skewed": create_skewed_case,
    "converted": create_converted_case,
    "forest": partial(create_sklearn_case, "RandomForest", n_estimators=30),
    "extra_trees": partial(create_sklearn_case, "ExtraTrees", n_classes=10, n_estimators=30),
    "bagging": partial(create_sklearn_case, "Bagging"),
    "adaboost": partial(create_sklearn_case, "AdaBoost"),
    "adaboost_r2": partial(create_sklearn_case, "AdaBoost", n_classes=0),
    "scaling": lambda: None,  # selects `benchmark_scaling`
}


def get_predict_methods(case):
    """Return each library's prediction method. For boosters on arrays, add ONNX Runtime on Boscage's exported model."""
    methods = {name: get_predict_method(model) for name, model in case.models.items()}
    if isinstance(case.split.X, np.ndarray) and "LightGBM" in methods:
        session = onnxruntime.InferenceSession(boscage.to_onnx(case.models["Boscage"]).SerializeToString())
        output_names = [session.get_outputs()[-1].name]
        methods["ONNX Runtime"] = lambda rows: session.run(output_names, {"X": rows})
    return methods


def measure_time_per_call(predict, batches):
    """Return the mean seconds per call of `predict`. Each call in a sample gets a different batch, as in a service."""
    time.sleep(SPIN_WAIT_SECONDS)  # let the previous library's threads stop spinning
    first_call_seconds = time_call(predict, batches[0])[0]
    n_calls = min(int(MIN_SAMPLE_SECONDS / first_call_seconds) + 1, len(batches))
    calls = {"predict": lambda: [predict(batch) for batch in batches[:n_calls]]}
    times, _ = measure_min_times(calls, repeats=5, budget_seconds=0.2)
    return times["predict"] / n_calls


def benchmark_case(name, case):
    """Print Boscage's time and its speed-up over each baseline, for each batch size and input format of `case`."""
    methods = get_predict_methods(case)
    X, y = case.split.X_test, case.split.y_test
    loss, *baseline_losses = (compute_loss(model, X[:LOSS_ROWS], y[:LOSS_ROWS]) for model in case.models.values())
    for batch_size in case.batch_sizes:
        batches = [X[start : start + batch_size] for start in range(0, len(X), batch_size)[:MAX_BATCH_COUNT]]
        baseline_times = {
            library: measure_time_per_call(methods[library], batches) for library in BASELINES if library in methods
        }
        for input_format, convert_batch in {"": lambda batch: batch, **case.input_converters}.items():
            converted_batches = [convert_batch(batch) for batch in batches]
            if converted_batches[0] is None:
                continue
            seconds = measure_time_per_call(methods["Boscage"], converted_batches)
            if input_format in CATBOOST_INPUT_FORMATS:
                baseline_times["CatBoost"] = measure_time_per_call(methods["CatBoost"], converted_batches)
            speedups = {library: f"{duration / seconds:.1f}x" for library, duration in baseline_times.items()}
            print_row(
                f"{name} {input_format}".strip(),
                f"{len(batches[0]):,}",
                f"{1000 * seconds:.3g}",
                *(speedups.get(library, "-") for library in BASELINES),
                f"{loss:.4g}, {min(baseline_losses):.4g}",
            )


def predict_concurrently(executor, model, batches):
    return list(executor.map(model.predict_proba, batches))


def benchmark_scaling():
    """Print time and temporary memory as the row count grows, then the time with one and four calling threads."""
    print()
    print_header("Input", "Rows", "Boscage, ms", "Memory beyond the result, MB")
    for label, split in ("float32 array", make_numeric_split()), ("frame with text", make_categorical_split()):
        model = boscage.GradientBoostingClassifier(n_estimators=100, max_leaf_nodes=63).fit(split.X, split.y)
        concatenate = np.vstack if isinstance(split.X, np.ndarray) else pd.concat
        for n_copies in 1, 10, 100:
            X = concatenate([split.X_test] * n_copies)
            seconds = measure_time_per_call(model.predict_proba, [X])
            tracemalloc.start()
            result_bytes = model.predict_proba(X).nbytes
            _, peak_bytes = tracemalloc.get_traced_memory()
            tracemalloc.stop()
            print_row(label, f"{len(X):,}", f"{1000 * seconds:.1f}", f"{(peak_bytes - result_bytes) / 1e6:.1f}")
        model.n_jobs = 1
        batches = [split.X_test] * 8
        for n_callers in 1, 4:
            with ThreadPoolExecutor(n_callers) as executor:
                seconds = measure_time_per_call(partial(predict_concurrently, executor, model), [batches])
            print_row(f"{label}, {n_callers} callers with n_jobs=1", f"8 x {TEST_ROWS:,}", f"{1000 * seconds:.1f}", "-")


def main():
    cases = select_datasets(__doc__, CASE_FACTORIES)
    is_scaling_selected = False
    print_header("Case", "Rows", "Boscage, ms", *BASELINES, "Loss, and the best peer's")
    for name, case in cases:
        if case is None:
            is_scaling_selected = True
        elif isinstance(case, TrainTestSplit):  # a dataset from --data
            benchmark_case(name, create_booster_case(case))
        else:
            benchmark_case(name, case)
    if is_scaling_selected:
        benchmark_scaling()


if __name__ == "__main__":
    main()
