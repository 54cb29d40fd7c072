"""Compare `boscage fit` and `boscage predict` on CSV files with a pandas and LightGBM script, including process start.

Both read a file, train 100 trees of 63 leaves with the same learning rate, score 20,000 held-out rows and save the
model. They then load it, read a second file, and write each row's ID, class and probabilities. The baseline is timed in
three variants: as two processes like Boscage, as one process, and as one process that reads with pyarrow.
"""

import argparse
import compileall
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import polars as pl
from datasets import make_synthetic_split
from measuring import measure_min_times, print_header, print_row
from sklearn.metrics import log_loss

import boscage

PARAMETER_OPTIONS = [
    "--set=n_estimators=100",
    "--set=max_leaf_nodes=63",
    "--set=learning_rate=0.1",
    "--set=early_stopping=false",
]
BASELINE_FIT_SCRIPT = """
import lightgbm, pandas as pd
from sklearn.metrics import log_loss, roc_auc_score
table = pd.read_csv("train.csv", dtype={"region": "category"}, engine=CSV_ENGINE)
X, y = table.drop(columns=["id", "y"]), table["y"]
n_held_out = min(20_000, len(table) // 5)
parameters = {"objective": "binary", "num_leaves": 63, "learning_rate": 0.1, "verbose": -1}
booster = lightgbm.train(parameters, lightgbm.Dataset(X[n_held_out:], y[n_held_out:]), 100)
probabilities = booster.predict(X[:n_held_out])
print(log_loss(y[:n_held_out], probabilities), roc_auc_score(y[:n_held_out], probabilities))
booster.save_model("model.txt")
"""
BASELINE_PREDICT_SCRIPT = """
import lightgbm, pandas as pd
table = pd.read_csv("new.csv", dtype={"region": "category"}, engine=CSV_ENGINE)
probabilities = lightgbm.Booster(model_file="model.txt").predict(table.drop(columns="id"))
output = {
    "id": table["id"],
    "prediction": (probabilities > 0.5).astype(int),
    "probability_0": 1 - probabilities,
    "probability_1": probabilities,
}
pd.DataFrame(output).to_csv("out.csv", index=False)
"""


def build_baseline_commands(csv_engine, *scripts):
    return [["-c", f"CSV_ENGINE = {csv_engine!r}{script}"] for script in scripts]


# The Python interpreter's arguments for each process of a variant.
COMMANDS_BY_VARIANT = {
    "boscage": [
        ["-m", "boscage", "fit", "train.csv", "--target=y", "--id=id", *PARAMETER_OPTIONS],
        ["-m", "boscage", "predict", "train.boscage", "new.csv", "--output=out.csv"],
    ],
    "two-scripts": build_baseline_commands("c", BASELINE_FIT_SCRIPT, BASELINE_PREDICT_SCRIPT),
    "one-script": build_baseline_commands("c", BASELINE_FIT_SCRIPT + BASELINE_PREDICT_SCRIPT),
    "one-script-pyarrow": build_baseline_commands("pyarrow", BASELINE_FIT_SCRIPT + BASELINE_PREDICT_SCRIPT),
}


def write_input_files(directory, n_rows):
    """Write train.csv and new.csv with 28 numeric columns, a text column and an ID. Return the labels of new.csv."""
    split = make_synthetic_split(n_rows, n_test_rows=n_rows)
    rng = np.random.default_rng(1)
    for file_name, X, target_column in ("train.csv", split.X, {"y": split.y}), ("new.csv", split.X_test, {}):
        regions = pl.Series(["north", "south", "east", "west"]).gather(rng.integers(4, size=n_rows))
        table = pl.DataFrame(X).with_columns(id=pl.int_range(n_rows), region=regions, **target_column)
        table.write_csv(directory / file_name, float_precision=4)
    return split.y_test


def run_variant(variant, directory):
    """Run the commands of `variant` in `directory`, and return the path of its predictions."""
    for command in COMMANDS_BY_VARIANT[variant]:
        subprocess.run([sys.executable, *command], cwd=directory, check=True, capture_output=True)
    return (directory / "out.csv").replace(directory / f"{variant}.csv")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--only", nargs="*", choices=list(COMMANDS_BY_VARIANT), default=list(COMMANDS_BY_VARIANT))
    parser.add_argument("--repeats", type=int, default=2)
    options = parser.parse_args()
    compileall.compile_dir(Path(boscage.__file__).parent, quiet=1)  # write the bytecode, as `pip install` does
    with tempfile.TemporaryDirectory() as directory:
        y_test = write_input_files(Path(directory), options.rows)
        calls = {variant: partial(run_variant, variant, Path(directory)) for variant in options.only}
        times, output_paths = measure_min_times(calls, options.repeats, budget_seconds=120)
        print_header(f"{options.rows:,} rows", "fit and predict", "against boscage", "log loss")
        for variant, seconds in times.items():
            loss = log_loss(y_test, pl.read_csv(output_paths[variant])["probability_1"])
            print_row(variant, f"{seconds:.1f} s", f"{seconds / times.get('boscage', np.nan):.2f}x", f"{loss:.4f}")


if __name__ == "__main__":
    main()
