"""Test that `offset` and `exposure` reach the scores, the report, ONNX and the server."""

import numpy as np
import onnxruntime
import pandas as pd
import pytest
from fastapi.testclient import TestClient
from numpy.testing import assert_allclose
from sklearn.metrics import r2_score

import boscage
from boscage.evaluation import evaluate
from boscage.server.app import create_app

TOKEN = "t" * 32
RNG = np.random.default_rng(0)
X = pd.DataFrame({"x": RNG.uniform(size=600)})
VALUES = RNG.uniform(0.1, 3, len(X))
TARGETS = {
    ("poisson", "exposure"): RNG.poisson(VALUES * np.exp(1 + X.x)),
    ("poisson", "offset"): RNG.poisson(np.exp(VALUES + X.x)),
    ("squared_error", "offset"): VALUES + X.x.to_numpy() + RNG.normal(0, 0.1, len(X)),
}


@pytest.fixture(params=TARGETS, ids="-".join)
def case(request, tmp_path):
    """Return a loaded model, its argument's name, its targets, and the predictions from its raw scores."""
    loss, name = request.param
    y = TARGETS[request.param]
    model = boscage.GradientBoostingRegressor(loss=loss, n_estimators=30).fit(X, y, **{name: VALUES})
    model.save(tmp_path / "model")
    scores = model.shap_values(X).sum(axis=1) + model.expected_value_ + (VALUES if name == "offset" else np.log(VALUES))
    return boscage.load(tmp_path / "model"), name, y, np.exp(scores) if loss == "poisson" else scores


def test_scores_use_the_argument_and_require_it(case, tmp_path):
    model, name, y, expected = case
    assert model.score(X, y, **{name: VALUES}) == pytest.approx(r2_score(y, expected))
    assert evaluate(model, X, y, **{name: VALUES}).scores["r2"].value == pytest.approx(r2_score(y, expected))
    page = model.report(X, y, tmp_path / "page.html", **{name: VALUES}).read_text(encoding="utf-8")
    assert f"{r2_score(y, expected):.3f}"[:4] in page
    for call in model.score, lambda *data: evaluate(model, *data), lambda *data: model.report(*data, tmp_path / "b"):
        with pytest.raises(ValueError, match=f"fitted with an {name}"):
            call(X, y)


def test_prediction_requires_an_offset_but_not_an_exposure(case):
    model, name, _, expected = case
    if name == "exposure":
        assert_allclose(model.predict(X), expected / VALUES)
        return
    for method in model.predict, model.staged_predict:
        with pytest.raises(ValueError, match="fitted with an offset"):
            method(X)


def test_onnx_graph_and_server_take_the_argument(case):
    model, name, _, expected = case
    session = onnxruntime.InferenceSession(boscage.to_onnx(model).SerializeToString())
    assert_allclose(session.run(None, {"x": X.to_numpy(), name: VALUES[:, None]})[0], expected, rtol=1e-5)
    client = TestClient(create_app(model, TOKEN), "http://127.0.0.1", headers={"Authorization": f"Bearer {TOKEN}"})
    body = {"rows": X[:3].to_dict("records"), name: VALUES[:3].tolist()}
    assert_allclose(
        [row["prediction"] for row in client.post("/predict", json=body).json()["predictions"]], expected[:3]
    )
    assert client.post("/predict", json=body | {name: [1, None, 1]}).status_code == 422


def test_warm_start_and_eval_set_require_the_same_arguments():
    y = TARGETS["poisson", "exposure"]
    model = boscage.GradientBoostingRegressor(loss="poisson", n_estimators=2, warm_start=True)
    with pytest.raises(ValueError, match="eval_offset"):
        model.fit(X, y, offset=VALUES, exposure=VALUES, eval_set=(X, y), eval_exposure=VALUES)
    with pytest.raises(ValueError, match="fitted with an exposure"):
        model.fit(X, y, exposure=VALUES).set_params(n_estimators=4).fit(X, y)
