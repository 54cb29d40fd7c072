"""Route rows through the fitted stages, each of which scores only the rows that the earlier stages passed on."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from narwhals.dependencies import get_pandas, is_pandas_dataframe
from numpy.typing import NDArray
from scipy.special import logit

from boscage.data.indexing import infer_passthrough_schema, select_subset
from boscage.data.schema import is_record
from boscage.data.targets import encode_known_labels
from boscage.estimators.cascade.calibration import StageThresholds
from boscage.estimators.cascade.sample_checks import require_held_out_rows
from boscage.estimators.cascade.score_keys import HASH_MASK, UNSCORED_KEY, build_key_matrix, convert_scores_to_keys
from boscage.estimators.cascade.stage import Stage, is_unsaved_placeholder, predict_positive_score
from boscage.estimators.cascade.stage_inputs import StageBatch
from boscage.jit.structs import Floats, Ints
from boscage.utils.warnings import warn_caller

DECISION_NAMES = ("clear", "review", "flag")
CLEAR, REVIEW, FLAG = range(3)
_EPSILON = 1e-15


class RoutingResult(NamedTuple):
    """Each row's decision code, the index of the stage that decided it, and that stage's score."""

    decisions: NDArray[np.int8]
    stage_indices: NDArray[np.int16]
    scores: Floats

    def compute_margins(self, thresholds: Floats) -> Floats:
        """Return the log-odds of each score minus that of its stage's threshold, negative exactly for cleared rows.

        A row without a score counts as a score of 1. A row that ties with its threshold gets the sign of its decision.
        """
        scores = np.nan_to_num(self.scores, nan=1).clip(_EPSILON, 1 - _EPSILON)
        margins = logit(scores) - logit(thresholds.clip(_EPSILON, 1 - _EPSILON))[self.stage_indices]
        return np.where(self.decisions == CLEAR, np.minimum(margins, -_EPSILON), np.maximum(margins, _EPSILON))

    def to_frame(self, X: Any, stage_names: Sequence[str]) -> Any:
        """Return a pandas frame with the index of `X` if `X` is one, and otherwise a Polars frame."""
        categorical_columns: dict[str, Any] = {
            "decision": (self.decisions, DECISION_NAMES),
            "stage": (self.stage_indices, tuple(stage_names)),
        }
        if is_pandas_dataframe(X):
            pd = get_pandas()
            columns = {
                name: pd.Categorical.from_codes(codes, dtype=_get_pandas_dtype(categories), validate=False)
                for name, (codes, categories) in categorical_columns.items()
            }
            return pd.DataFrame(columns | {"score": self.scores}, index=X.index, copy=False)
        import polars as pl  # slow to import, and it starts threads

        # Indexing, unlike `gather`, avoids the query engine, which is slow to start and hangs after a fork.
        series = [
            _get_polars_categories(name, categories)[codes.astype(np.uint32)]
            for name, (codes, categories) in categorical_columns.items()
        ]
        return pl.DataFrame([*series, pl.Series("score", self.scores)])


@lru_cache
def _get_pandas_dtype(categories: tuple[str, ...]) -> Any:
    """Return a cached dtype, because constructing one takes longer than deciding a thousand rows."""
    return get_pandas().CategoricalDtype(categories)


@lru_cache
def _get_polars_categories(name: str, categories: tuple[str, ...]) -> Any:
    import polars as pl

    return pl.Series(name, categories, dtype=pl.Enum(categories))


@dataclass(frozen=True)
class StageRouter:
    """The fitted `estimators`, with the `stages` that supply their names and fetch functions."""

    stages: Sequence[Stage]
    estimators: Sequence[Any]
    positive_index: int
    seed: int

    def compute_keys(self, batch: StageBatch, reject_training_rows: bool = False) -> Ints:
        """Return every stage's key for every row. A failed fetch raises here, because it would hide a miss.

        With `reject_training_rows`, raise `ValueError` if a stage recognizes the rows as its training rows.
        """
        stage_scores = []
        for stage_index, stage in enumerate(self.stages):
            if batch.find_absent_columns(stage_index):
                batch, _ = batch.fetch_columns(stage_index, stage)
            stage_scores.append(self._predict_scores(stage_index, batch))
            if reject_training_rows:
                stage_input = batch.select_stage_input(stage_index)
                require_held_out_rows(self.estimators[stage_index], stage_input, f"stage {stage.name!r}")
        return build_key_matrix(stage_scores, batch.compute_hashes(self.seed))

    def decide(self, batch: StageBatch, thresholds: StageThresholds) -> RoutingResult:
        """Score the rows stage by stage. A row stops when it is cleared or gets no score."""
        n_rows = batch.n_rows
        last_stage_index = len(self.stages) - 1
        result = RoutingResult(np.full(n_rows, REVIEW, np.int8), np.zeros(n_rows, np.int16), np.full(n_rows, np.nan))
        for stage_index, clear_below in enumerate(thresholds.clear_below):
            if not batch.n_rows:
                break
            batch, scores = self._fetch_and_score(stage_index, batch)
            flag_above = thresholds.flag_above if stage_index == last_stage_index else UNSCORED_KEY
            keys = self._compute_keys_for_thresholds(batch, scores, clear_below, flag_above)
            is_uncleared = keys >= clear_below
            is_passed = is_uncleared & (keys != UNSCORED_KEY)
            is_flagged = is_passed & (keys > flag_above)
            rows = slice(None) if batch.row_indices is None else batch.row_indices
            result.stage_indices[rows] = stage_index
            result.scores[rows] = scores
            result.decisions[rows] = is_uncleared.view(np.int8) + is_flagged  # CLEAR, REVIEW, FLAG are 0, 1, 2
            if stage_index < last_stage_index:
                passed_rows = np.flatnonzero(is_passed)
                if len(passed_rows) < batch.n_rows:
                    batch = batch.select_rows(passed_rows)
        return result

    def _compute_keys_for_thresholds(
        self, batch: StageBatch, scores: Floats, clear_below: int, flag_above: int
    ) -> Ints:
        """Return keys that compare correctly with both thresholds. Only rows that tie with one are hashed."""
        keys = convert_scores_to_keys(scores)
        tied_rows = np.flatnonzero((keys == (clear_below & ~HASH_MASK)) | (keys == (flag_above & ~HASH_MASK)))
        if len(tied_rows):
            keys[tied_rows] |= batch.compute_hashes(self.seed, tied_rows)
        return keys

    def _fetch_and_score(self, stage_index: int, batch: StageBatch) -> tuple[StageBatch, Floats]:
        """Return the batch with the stage's costly columns, and the stage's scores.

        A row whose fetched values are all missing scores NaN. If the fetch fails, or the stage cannot read its result,
        all rows score NaN and a warning is issued.
        """
        if not batch.find_absent_columns(stage_index):
            return batch, self._predict_scores(stage_index, batch)
        stage = self.stages[stage_index]
        scores = np.full(batch.n_rows, np.nan)
        try:
            batch, is_all_missing = batch.fetch_columns(stage_index, stage)
            fetched_rows = np.flatnonzero(~is_all_missing)
            if len(fetched_rows):
                scores[fetched_rows] = self._predict_scores(stage_index, batch.select_rows(fetched_rows))
        except Exception as error:
            warn_caller(
                f"{batch.n_rows:,} rows go to review, because stage {stage.name!r} could not get its costly columns. "
                f"{type(error).__name__}: {error}"
            )
        return batch, scores

    def _predict_scores(self, stage_index: int, batch: StageBatch) -> Floats:
        estimator = self.estimators[stage_index]
        X = batch.select_stage_input(stage_index)
        return predict_positive_score(estimator, self.stages[stage_index].name, X, self.positive_index)


def call_reviewer(reviewer: Any, X: Any, rows: Ints, classes: NDArray[Any], positive_index: int) -> Any:
    """Return the class index that `reviewer` gives each of `rows`, or `positive_index` if it is not attached."""
    if is_unsaved_placeholder(reviewer):
        warn_caller("Rows to review are predicted as positive until you call attach(reviewer=...).")
        return positive_index
    if isinstance(X, list | tuple):
        _, X = infer_passthrough_schema(X)
    labels = reviewer(X if is_record(X) else select_subset(X, rows))
    try:
        return encode_known_labels(labels, classes, len(rows))
    except ValueError as error:
        raise ValueError(
            f"reviewer must return one of {classes.tolist()} for each of its {len(rows):,} input rows."
        ) from error
