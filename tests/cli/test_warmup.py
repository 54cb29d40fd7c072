"""Tests of `boscage warmup`."""

import ast
import os
import subprocess
import sys
from pathlib import Path

import pytest

import boscage
from boscage.cli import main
from boscage.utils.optional_dependencies import _MODULES_BY_EXTRA

SCRIPT_WITHOUT_COMPILER = """
import numpy as np, pandas as pd, polars as pl, scipy.sparse
import boscage, boscage.jit.numba_internals
from boscage.data.schema import Schema

def fail_on_compile(self, function):
    raise SystemExit(f"{function.__name__} had to be compiled for {self.state.args}")

boscage.jit.numba_internals.KernelCompiler.compile_extra = fail_on_compile
rng = np.random.default_rng(0)
X = rng.normal(size=(30_000, 4))
frame = pd.DataFrame(X).add_prefix("x").assign(shop=rng.integers(60, size=len(X)).astype(str))
parameters = {"n_estimators": 3}
for table in X, X.astype(np.float32), frame, scipy.sparse.csr_array(X):
    for model, y in [
        (boscage.GradientBoostingClassifier(**parameters, subsample=0.5), np.digitize(X[:, 0], [0, 1])),
        (boscage.GradientBoostingRegressor(**parameters, loss="huber"), X[:, 0]),
        (boscage.RandomForestClassifier(**parameters, max_depth=12), X[:, 0] > X[:, 1]),
        (boscage.AdaBoostRegressor(**parameters), X[:, 0]),
    ]:
        model.fit(table, y, np.abs(X[:, 3])).save("model")
        for estimator in model, boscage.load("model"):
            for row_count in 1, 5, len(X):
                estimator.predict(table[:row_count])
            if hasattr(estimator, "expected_value_"):
                estimator.shap_values(table[:3])
    boscage.CascadeClassifier([("only", boscage.RandomForestClassifier(2, max_depth=3))]).fit(table, X[:, 0] > 1)
for category_count in 9, 999, 40_000:
    texts = pl.DataFrame({"text": [*(str(row % category_count) for row in range(40_000)), None]})
    dtypes = pl.String, pl.Categorical, pl.Enum(list(map(str, range(category_count))))
    frames = [texts.cast(dtype)[:stop] for dtype in dtypes for stop in (-1, None)]
    frames += [texts.to_pandas().astype(dtype)[::step] for dtype in (object, "string", "category") for step in (1, 2)]
    for frame in *frames, frames[2].to_arrow():
        Schema.infer_and_encode(frame)[0].encode(frame)
"""


def test_no_kernel_is_compiled_after_warmup(tmp_path, capsys):
    with pytest.raises(SystemExit, match=r"^0$"):
        main(["warmup"])
    cache_directory = Path(capsys.readouterr().out.split(" in ")[1].strip())
    assert any(cache_directory.glob("compute_block_shap-*"))
    result = subprocess.run(
        [sys.executable, "-c", SCRIPT_WITHOUT_COMPILER], cwd=tmp_path, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr


SCRIPT_WITHOUT_EXTRAS = """
import sys
from boscage.estimators.warmup import _import_modules
from boscage.jit.decorators import get_registered_names

sys.modules.update(dict.fromkeys(sys.argv[1:]))
for module_name in _import_modules("boscage"):
    print(*get_registered_names(module_name))
"""


def test_every_kernel_outside_the_cuda_backend_is_registered_without_extras():
    package_directory = Path(boscage.__file__).parent
    expected_names = [
        f"{'.'.join(path.relative_to(package_directory.parent).with_suffix('').parts)}:{node.name}"
        for path in package_directory.rglob("*.py")
        if path.parent.name != "cuda"
        for node in ast.parse(path.read_text(encoding="utf-8")).body
        if isinstance(node, ast.FunctionDef) and {"kernel", "task"} & set(map(ast.unparse, node.decorator_list))
    ]
    blocked_modules = [name for names in _MODULES_BY_EXTRA.values() for name in names]
    command = [sys.executable, "-c", SCRIPT_WITHOUT_EXTRAS, *blocked_modules, "pandas", "pydantic", "starlette"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert expected_names
    assert sorted(result.stdout.split()) == sorted(expected_names)


def test_warmup_fails_without_writable_cache_directory(tmp_path):
    (tmp_path / "file").touch()
    environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path / "file")}
    result = subprocess.run(
        [sys.executable, "-m", "boscage", "warmup"], env=environment, capture_output=True, text=True
    )
    assert result.returncode == 1
    assert "Set NUMBA_CACHE_DIR" in result.stderr
