"""Tests of the HTTP API, through an in-process client."""

import json

import numpy as np
import polars as pl
import pytest
from fastapi.testclient import TestClient
from numpy.testing import assert_array_equal
from sklearn.tree import DecisionTreeRegressor
from support.review_factories import create_small_stages, generate_claims, get_fitted_cascade, record_verdicts

import boscage
from boscage.server.app import create_app
from boscage.server.middleware import MAX_BODY_BYTES, derive_reviewer_token
from boscage.server.request_schema import MAX_ROWS

API_TOKEN = "a-token-for-the-tests"
REVIEWER_TOKEN = derive_reviewer_token(API_TOKEN)
JSON_HEADERS = {"Content-Type": "application/json"}
VALID_ROW = {"amount": 1400.5, "region": "007", "age": None, "is_new": True, "filed": "2024-03-01", "wait": 60}


def create_client(model, queue=None, token=API_TOKEN, **app_options):
    app = create_app(model, API_TOKEN, queue, **app_options)
    return TestClient(app, "http://127.0.0.1:8000", headers={"Authorization": f"Bearer {token}"})


def request_predictions(client, rows):
    return client.post("/predict", json={"rows": rows}).json()["predictions"]


def serialize_claims(frame):
    return json.loads(frame.with_columns(pl.col("wait").dt.total_seconds()).write_json())


@pytest.fixture(scope="module")
def cascade():
    return get_fitted_cascade()


@pytest.fixture(scope="module")
def cascade_client(cascade):
    return create_client(cascade)


@pytest.fixture
def queue(tmp_path):
    return boscage.ReviewQueue(tmp_path / "queue", audit_rate=0.3, random_state=0)


def test_classifier_matches_python_api_for_every_column_kind():
    frame, y = generate_claims(400)
    X = frame.drop("claim").with_columns(code=2**62 + pl.Series(y == "fraud").cast(int))
    model = boscage.GradientBoostingClassifier(n_estimators=20, categorical_features=["code"]).fit(X, y)
    predictions = request_predictions(create_client(model), serialize_claims(X[:, ::-1]))
    assert_array_equal([record["prediction"] for record in predictions], model.predict(X))
    probabilities = [[record["probabilities"][label] for label in model.classes_] for record in predictions]
    assert_array_equal(probabilities, model.predict_proba(X))


@pytest.mark.parametrize("parameters", [{}, {"loss": "quantile", "quantile": [0.1, 0.9]}])
def test_regressor_without_column_names_accepts_list_rows(parameters):
    X = np.random.default_rng(0).normal(size=(200, 3))
    model = boscage.GradientBoostingRegressor(n_estimators=5, **parameters).fit(X, X[:, 0])
    client = create_client(model)
    assert request_predictions(client, X.tolist()) == [{"prediction": value} for value in model.predict(X).tolist()]
    assert "list of 3 values" in client.post("/predict", json={"rows": [[1, 2]]}).json()["detail"]


def test_converted_model_accepts_booleans_in_numeric_columns():
    X = pl.DataFrame({"is_new": [True, False] * 4, "amount": [0.5, 0.5, 2, 2] * 2})
    source_model = DecisionTreeRegressor().fit(X, X["is_new"] + 2 * X["amount"])
    client = create_client(boscage.convert(source_model))
    expected = [{"prediction": value} for value in source_model.predict(X).tolist()]
    for rows in X, X.cast(pl.Float64):
        assert request_predictions(client, rows.to_dicts()) == expected


def test_lightgbm_member_receives_pandas_categoricals(tmp_path):
    lightgbm = pytest.importorskip("lightgbm")
    frame, y = generate_claims(400)
    frame = frame.select("region", "amount", code=pl.col("age") % 3)
    X = frame.to_pandas().astype({"region": "category", "code": "category"})
    member = lightgbm.LGBMClassifier(n_estimators=5, n_jobs=1, verbose=-1)
    model = boscage.VotingClassifier([("lightgbm", member)], voting="soft").fit(X, y)
    model.save(tmp_path / "model")
    trusted_types = ["lightgbm.basic.Booster", "lightgbm.sklearn.LGBMClassifier", "collections.OrderedDict"]
    client = create_client(boscage.load(tmp_path / "model", trusted_types))
    row_mask = (frame["region"] != "007").to_numpy()  # omits one of the training categories
    predictions = request_predictions(client, frame.filter(row_mask).to_dicts())
    fraud_probabilities = [record["probabilities"]["fraud"] for record in predictions]
    assert_array_equal(fraud_probabilities, model.predict_proba(X)[row_mask, 0])


def test_multi_output_predictions_are_lists():
    X = np.random.default_rng(0).normal(size=(50, 2))
    model = boscage.DecisionTreeClassifier().fit(X, X > 0)
    assert request_predictions(create_client(model), [[3, -3]]) == [
        {"prediction": [True, False], "probabilities": [{"false": 0, "true": 1}, {"false": 1, "true": 0}]}
    ]


def test_cascade_returns_decisions(cascade, cascade_client):
    X = generate_claims(200, 1)[0].drop("claim")
    response = cascade_client.post("/predict", json={"rows": serialize_claims(X)})
    assert response.json() == {"predictions": cascade.decide(X).to_dicts()}


@pytest.mark.parametrize(
    ("invalid_row", "expected_message"),
    [
        (VALID_ROW | {"amount": "1400"}, """rows[1]['amount'] must be a finite number, or null, not "1400"."""),
        (VALID_ROW | {"amount": True}, "must be a finite number"),
        (VALID_ROW | {"amount": float("nan")}, "must be a finite number"),
        (VALID_ROW | {"amount": 10**400}, "must be a finite number"),
        (VALID_ROW | {"amount": [1]}, "not a list"),
        (VALID_ROW | {"region": 7}, "must be text"),
        (VALID_ROW | {"region": "\ud800"}, "must be text"),
        (VALID_ROW | {"is_new": "true"}, "must be true or false"),
        (VALID_ROW | {"filed": "01/02/2024"}, "must be a date"),
        (VALID_ROW | {"filed": "0001-01-01T00:00+05:00"}, "must be a date"),
        (VALID_ROW | {"wait": 1e300}, "must be a number of seconds"),
        (VALID_ROW | {"Amount": 1}, "has the unknown column 'Amount'"),
        ({"amount": 1}, "lacks 'age', 'filed'"),
        (list(VALID_ROW.values()), "must be an object"),
    ],
)
def test_schema_violation_is_reported_in_error_detail(cascade_client, invalid_row, expected_message):
    body = json.dumps({"rows": [VALID_ROW, invalid_row]})
    response = cascade_client.post("/predict", content=body, headers=JSON_HEADERS)
    assert response.status_code == 422
    assert expected_message in response.json()["detail"]


@pytest.mark.parametrize("route", ["/predict", "/review/next"])
@pytest.mark.parametrize(
    "body",
    [
        pytest.param(b"", id="empty"),
        pytest.param(b"{", id="truncated"),
        pytest.param(b"\xff\xfe\xfd", id="invalid encoding"),
        pytest.param(b"[" * 100_000, id="deeply nested"),
        pytest.param(b"[]", id="array"),
        pytest.param(b'{"rows": []}', id="no rows"),
        pytest.param(b'{"rows": [], "rows": []}', id="duplicate key"),
        pytest.param(b'{"\\ud800": 1}', id="lone surrogate"),
    ],
)
def test_malformed_body_is_rejected_with_error_detail(cascade, queue, route, body):
    response = create_client(cascade, queue).post(route, content=body, headers=JSON_HEADERS)
    assert response.status_code in (400, 422)
    assert isinstance(response.json()["detail"], str)


@pytest.mark.parametrize("route", ["/predict", "/review/next"])
def test_oversized_body_is_rejected_with_or_without_content_length(cascade, queue, route):
    client = create_client(cascade, queue)
    body = b" " * MAX_BODY_BYTES + b"{}"
    chunked_body = iter([body[:9], body[9:]])
    for content in body, chunked_body:
        assert client.post(route, content=content, headers=JSON_HEADERS).status_code == 413


def test_row_count_is_limited(cascade_client):
    assert cascade_client.post("/predict", json={"rows": [VALID_ROW] * MAX_ROWS}).status_code == 200
    assert cascade_client.post("/predict", json={"rows": [VALID_ROW] * (MAX_ROWS + 1)}).status_code == 413


def test_routes_require_token_and_reviewer_token_is_limited_to_review_routes(cascade, queue):
    methods_by_route = create_client(cascade, queue).get("/openapi.json").json()["paths"] | {"/openapi.json": ["get"]}
    assert {"/predict", "/queue", "/review/next", "/health"} <= methods_by_route.keys()
    for token in "", API_TOKEN[:-1], REVIEWER_TOKEN:
        client = create_client(cascade, queue, token)
        for route, (method,) in methods_by_route.items():
            if route == "/health":
                expected_status = 200
            elif token != REVIEWER_TOKEN:
                expected_status = 401
            elif route.startswith("/review/"):
                expected_status = 422  # authorized, but the required fields are missing
            else:
                expected_status = 403
            assert client.request(method, route, json={}).status_code == expected_status, route


@pytest.mark.parametrize(
    ("headers", "expected_status"),
    [
        ({"Origin": "http://127.0.0.1:8000", "Sec-Fetch-Site": "same-origin"}, 200),
        ({"Origin": "http://127.0.0.1:8001"}, 403),
        ({"Origin": "https://elsewhere.invalid"}, 403),
        ({"Origin": "null"}, 403),
        ({"Sec-Fetch-Site": "cross-site"}, 403),
        ({"Content-Type": "text/plain"}, 415),
        ({"Host": "elsewhere.invalid:8000"}, 400),
        ({"Host": "[broken"}, 400),
        ({"Host": "LOCALHOST:9"}, 200),
        ({"Host": "[::1]:8000"}, 200),
        ({"Host": "team.invalid", "Origin": "https://team.invalid"}, 200),
    ],
)
def test_cross_origin_requests_are_rejected_despite_valid_token(cascade, headers, expected_status):
    client = create_client(cascade, host_names=["team.invalid"])
    response = client.post("/predict", json={"rows": [VALID_ROW]}, headers=headers)
    assert response.status_code == expected_status
    assert "default-src 'none'" in response.headers["content-security-policy"]
    assert "access-control-allow-origin" not in response.headers


def test_short_token_is_rejected(cascade):
    with pytest.raises(ValueError, match="16 or more"):
        create_app(cascade, "")


def test_openapi_lists_model_columns_and_has_valid_example(cascade_client):
    operation = cascade_client.get("/openapi.json").json()["paths"]["/predict"]["post"]
    request_body = operation["requestBody"]["content"]["application/json"]
    assert request_body["schema"]["properties"]["rows"]["items"]["required"] == list(VALID_ROW)
    assert cascade_client.post("/predict", json=request_body["example"]).status_code == 200


def test_queue_route_matches_python_api(cascade, queue):
    client = create_client(cascade, queue)
    frame, _ = generate_claims(100, 1)
    rows = serialize_claims(frame.drop("claim"))
    result = client.post("/queue", json={"rows": rows, "ids": frame["claim"].to_list()}).json()
    assert result["predictions"] == cascade.decide(frame.drop("claim")).to_dicts()
    assert (result["new_rows"], result["new_cases"]) == (100, queue.backlog())
    assert queue.add(cascade, frame, "claim").new_rows == 0
    assert client.post("/queue", json={"rows": rows}).status_code == 422


@pytest.mark.parametrize("route", ["/predict", "/queue"])
def test_absent_costly_columns_are_fetched(queue, route):
    frame, y = generate_claims(2000)
    X = frame.select("amount", "age", costly=pl.col("amount") * 2)
    first_stage, second_stage = create_small_stages()
    costly_stage = boscage.Stage(
        *second_stage, costly_columns=["costly"], fetch=lambda rows: {"costly": rows["amount"] * 2}
    )
    model = boscage.CascadeClassifier([first_stage, costly_stage], 0.2, 0.8, 0, pos_label="fraud", n_jobs=1).fit(X, y)
    client = create_client(model, queue)
    extra_fields = {"ids": list(range(50))} if route == "/queue" else {}
    for rows in X[:50].drop("costly"), X[:50]:
        result = client.post(route, json={"rows": rows.to_dicts()} | extra_fields).json()
        assert result["predictions"] == model.decide(X[:50]).to_dicts()


@pytest.mark.parametrize("has_column_names", [True, False])
def test_queue_route_stores_groups_for_recalibration(tmp_path, has_column_names):
    frame, y = generate_claims(1500)
    groups = np.arange(1500) // 2
    if has_column_names:
        X = frame.select("amount", "age")
        rows = X[1200:].to_dicts()
    else:
        X = frame.select("amount", pl.col("age").fill_null(0)).to_numpy()
        rows = X[1200:].tolist()
    model = boscage.CascadeClassifier(create_small_stages(), 0.3, 0.8, 0, pos_label="fraud", n_jobs=1)
    model.fit(X[:1200], y[:1200], groups=groups[:1200])
    queue = boscage.ReviewQueue(tmp_path / "queue", audit_rate=1)
    client = create_client(model, queue)
    body = {"rows": rows, "ids": list(range(1200, 1500))}
    assert '"groups"' in client.post("/queue", json=body).json()["detail"]
    assert client.post("/queue", json=body | {"groups": groups[1200:].tolist()}).json()["new_cases"] == 300
    is_fraud = y[1200:] == "fraud"
    record_verdicts(queue, dict(zip(body["ids"], is_fraud, strict=True)))
    positive_group_count = len(set(groups[1200:][is_fraud]))
    assert queue.recalibrate(model, groups="group").summary().n_positives == positive_group_count


def test_audit_cases_are_indistinguishable_before_verdict(cascade, queue):
    queue.add(cascade, generate_claims(40, 1)[0], "claim")
    client = create_client(cascade, queue, REVIEWER_TOKEN)
    cases = queue.cases()
    assert set(cases["decision"]) == {"clear", "review"}
    for verdict_count in range(cases.height):
        page_state = client.post("/review/next", json={"reviewer": "a"}).json()
        case = page_state["case"]
        assert page_state.keys() == {"case", "backlog", "skipped", "recent", "positive_class"}
        assert page_state["backlog"] == cases.height - verdict_count
        assert case.keys() == {"id", "values"}
        assert [value["column"] for value in case["values"]] == list(VALID_ROW)
        assert all(list(value) == ["column", "value", "is_key"] for value in case["values"])
        assert client.get("/review/history", params={"id": case["id"]}).status_code == 409
        record = client.post("/review/verdict", json={"reviewer": "a", "id": case["id"], "verdict": "negative"}).json()
        assert (record["stage"], record["score"]) == cases.filter(id=case["id"]).select("stage", "score").row(0)
    assert client.post("/review/undo", json={"reviewer": "b", "id": case["id"]}).status_code == 409
    assert client.post("/review/undo", json={"reviewer": "a", "id": "absent"}).status_code == 404
    client.post("/review/undo", json={"reviewer": "a", "id": case["id"]})
    assert client.get("/review/history", params={"id": case["id"]}).status_code == 409
