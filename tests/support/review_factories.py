"""Factories of rows, decisions, queues and a cascade, for the tests of the review queue and the server.

`python tests/support/review_factories.py` writes the sample queue of the current schema version, if it does not exist.
"""

import datetime as dt
from functools import cache
from pathlib import Path

import numpy as np
import polars as pl

from boscage import CascadeClassifier, GradientBoostingClassifier, ReviewQueue
from boscage.review.database import MIGRATIONS

SAMPLES_DIRECTORY = Path(__file__).parents[1] / "review" / "samples"


def generate_decisions(row_count, seed=0, first_id=0, review_threshold=0.7):
    """Return a table of decisions with uniform scores, and the matching rows, whose IDs start at `first_id`."""
    scores = np.random.default_rng(seed).random(row_count)
    decisions = np.where(scores > review_threshold, "review", "clear")
    ids = np.arange(first_id, first_id + row_count)
    rows = pl.DataFrame({"id": ids, "amount": ids * 1.5})
    return pl.DataFrame({"decision": decisions, "stage": "only", "score": scores}), rows


def create_filled_queue(path, row_count=60, audit_rate=0.0, **queue_options):
    """Create a queue that holds `generate_decisions(row_count)` under the version "v1"."""
    queue = ReviewQueue(path, audit_rate=audit_rate, random_state=0, **queue_options)
    queue.add_decisions(*generate_decisions(row_count), "id", version="v1")
    return queue


def lease_case_ids(queue, count=10**9):
    """Lease up to `count` cases to the reviewer "everything" in one transaction, and return their IDs in order."""
    return [case.id for case in queue._lease_cases("everything", count, lease_seconds=3600)]


def record_verdicts(queue, verdict_by_id):
    """Record many verdicts in one transaction, as the reviewer "oracle"."""
    path = queue.path.with_suffix(".verdicts.csv")
    pl.DataFrame({"id": list(verdict_by_id), "verdict": list(map(bool, verdict_by_id.values()))}).write_csv(path)
    queue.import_verdicts(path, "oracle")


def generate_claims(row_count, seed=0, first_id=0, shift=0.0):
    """Return a frame with columns of every kind, and labels "fraud" or "honest" that depend only on amount and region.

    Claim numbers start at `first_id`. `shift` moves the amounts, in standard deviations, and keeps the labels.
    """
    rng = np.random.default_rng(seed)
    amount = rng.normal(shift, 1, row_count)
    region = rng.choice(["north", "south", "007"], row_count)
    is_fraud = 2.5 * (amount - shift) + 2 * (region == "007") + rng.logistic(size=row_count) > 3.5
    frame = pl.DataFrame(
        {
            "claim": [f"C-{number}" for number in range(first_id, first_id + row_count)],
            "amount": (1000 + 200 * amount).round(2),
            "region": region,
            "age": pl.Series(rng.integers(18, 80, row_count)).set(pl.Series(rng.random(row_count) < 0.1), None),
            "is_new": rng.random(row_count) < 0.5,
            "filed": [dt.date(2024, 1, 1) + dt.timedelta(int(days)) for days in rng.integers(0, 300, row_count)],
            "wait": [dt.timedelta(minutes=int(minutes)) for minutes in rng.integers(0, 900, row_count)],
        }
    )
    return frame, np.where(is_fraud, "fraud", "honest")


def create_small_stages():
    return [
        (name, GradientBoostingClassifier(n_estimators=tree_count, max_leaf_nodes=4, early_stopping=False))
        for name, tree_count in (("quick", 8), ("thorough", 30))
    ]


@cache
def get_fitted_cascade():
    """Return a cached cascade, which tests must not modify. Its positive class is `classes_[0]`."""
    frame, y = generate_claims(4000)
    model = CascadeClassifier(create_small_stages(), 0.1, 0.9, 0, pos_label="fraud", n_jobs=1)
    return model.fit(frame.drop("claim"), y)


def write_sample_queue():
    """Write a queue with a verdict, a correction and a skip, together with its rows and its expected tables."""
    path = SAMPLES_DIRECTORY / f"queue.{len(MIGRATIONS)}.sqlite"
    if path.exists():
        return
    queue = ReviewQueue(path, audit_rate=0.3, random_state=0)
    frame, _ = generate_claims(30, seed=1)
    frame.write_parquet(path.with_suffix(".rows.parquet"))
    queue.add(get_fitted_cascade(), frame, "claim", version="first")
    first_id, second_id = lease_case_ids(queue, 2)
    queue.record(first_id, "positive", "everything", "größe")
    queue.correct(first_id, "negative", "second opinion")
    queue.skip(second_id, "everything")
    queue.record(queue.next_case("other").id, "positive", "other")
    queue.cases().write_json(path.with_suffix(".cases.json"))
    queue.verdicts(history=True).write_json(path.with_suffix(".verdicts.json"))


if __name__ == "__main__":
    write_sample_queue()
