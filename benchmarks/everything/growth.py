"""Measure how the time and peak memory of `fit` and `predict` grow with ten times the rows. Linux only."""

import multiprocessing
from functools import partial

from measuring import measure_time_and_memory, print_header, print_row

from boscage.estimators.warmup import compile_all_kernels
from everything.models import MODEL_FACTORIES
from everything.synthetic_data import make_split

SPECIAL_DATASETS = [("wide", "NumPy"), ("100 classes", "NumPy"), ("100,000 categories", "pandas"), ("text", "sparse")]
# Each case is (estimator family, dataset shape, interface).
CASES = [
    *((family, "large", "NumPy") for family in MODEL_FACTORIES if family != "AutoEnsemble"),
    ("AutoEnsemble", "medium", "NumPy"),
    *((family, *dataset) for dataset in SPECIAL_DATASETS for family in ("RandomForest", "GradientBoosting")),
]
FORMAT_SPECS = ".3g", ",.0f", ".2g", ",.0f"  # for the values that `measure_case` returns


def measure_case(family, shape, interface, row_multiplier):
    """Return the seconds and the peak added megabytes of `fit`, followed by those of `predict`."""
    split = make_split(shape, interface, row_multiplier)
    model = MODEL_FACTORIES[family](split)["Boscage"]
    warmup_model = MODEL_FACTORIES[family](split)["Boscage"]
    warmup_model.fit(split.X[:1000], split.y[:1000]).predict(split.X[:1000])  # load the code before measuring
    del warmup_model
    fit_cost = measure_time_and_memory(partial(model.fit, split.X, split.y))
    predict_cost = measure_time_and_memory(partial(model.predict, split.X_test))
    return *fit_cost, *predict_cost


def main():
    compile_all_kernels()
    print_header("Estimator", "Shape", "Fit, s", "Fit, MB", "Predict, s", "Predict, MB")
    for family, shape, interface in CASES:
        with multiprocessing.get_context("fork").Pool(1, maxtasksperchild=1) as pool:  # a new process for each call
            base_costs = pool.apply(measure_case, (family, shape, interface, 1))
            scaled_costs = pool.apply(measure_case, (family, shape, interface, 10))
        columns = zip(base_costs, scaled_costs, FORMAT_SPECS, strict=True)
        print_row(family, shape, *(f"{base:{spec}} → {scaled:{spec}}" for base, scaled, spec in columns))


if __name__ == "__main__":
    main()
