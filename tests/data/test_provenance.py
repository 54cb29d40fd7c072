"""Test that the JSON keys of `Provenance`, which model files store, do not change."""

import json

from boscage.data.provenance import ColumnRoles, FileDialect, Fingerprint, Provenance

PROVENANCE = Provenance(
    fingerprint=Fingerprint(n_rows=1, hashes=bytes.fromhex("0eb1c8db")),
    roles=ColumnRoles(target="y", ids=("id",), weight="w", group="g", time="t"),
    dialect=FileDialect(";", ",", ("?",), {"day": "%d/%m/%Y"}),
    held_out_row_count=5,
    held_out_scores={"rmse": [1.5, 1.0, 2.0, None]},
)
STORED_JSON = {
    "rows": {"count": 1, "hashes": "0eb1c8db"},
    "roles": {"target": "y", "ids": ["id"], "weight": "w", "group": "g", "time": "t"},
    "habits": {"separator": ";", "decimal": ",", "missing": ["?"], "date_formats": {"day": "%d/%m/%Y"}},
    "held_out": {"count": 5, "scores": {"rmse": [1.5, 1.0, 2.0, None]}},
}


def test_to_json_writes_stored_keys_in_order():
    assert json.dumps(PROVENANCE.to_json()) == json.dumps(STORED_JSON)


def test_update_from_json_reads_stored_keys():
    provenance = Provenance()
    provenance.update_from_json(STORED_JSON)
    assert provenance == PROVENANCE
