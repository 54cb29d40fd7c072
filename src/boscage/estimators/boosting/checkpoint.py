"""The progress of a boosting fit, from which it resumes and ends in the same model.

A fit has one stage, or two if it refits. All other state of an iteration follows from the trees before it.
"""

import json
import time
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from importlib.metadata import version
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np

from boscage.data.table import SparseTable, Table
from boscage.formats import model_file
from boscage.formats.serialization import register_serializable
from boscage.formats.type_checks import validate_attribute_types
from boscage.jit.structs import Ints
from boscage.numerics.rng import hash_row_indices
from boscage.parallel.collective import allreduce_sum, get_global_row_indices
from boscage.trees.model import TreeEnsemble
from boscage.utils.offsets import compute_segment_ids

_MIN_SECONDS_BETWEEN_WRITES = 5.0
_TRAINING_TO_WRITING_RATIO = 20  # writing takes at most about a twentieth of the time


class CheckpointSegment(NamedTuple):
    """Consecutive iterations of one stage, whose boosters run in lockstep."""

    trees: list[TreeEnsemble]  # by booster
    is_stalled: list[bool]  # by booster, after the last iteration
    losses: list[float]  # on the validation rows


def concatenate_segments(segments: Sequence[CheckpointSegment]) -> CheckpointSegment:
    trees_by_booster = zip(*(segment.trees for segment in segments), strict=True)
    return CheckpointSegment(
        trees=[TreeEnsemble.concatenate_ensembles(trees) for trees in trees_by_booster],
        is_stalled=segments[-1].is_stalled,
        losses=[loss for segment in segments for loss in segment.losses],
    )


@register_serializable("BoostingCheckpoint")
@dataclass
class Checkpoint:
    """The segments of a fit. They are written to `path`, or passed to `forward`, or else not recorded at all."""

    seed: int
    fingerprint: list[int] | None = None  # of the data and the configuration; set only if there is a `path`
    stages: list[list[CheckpointSegment]] = field(default_factory=lambda: [[], []])
    path: Path | None = None
    forward: Callable[..., Any] | None = None  # on a worker: sends each segment to the client
    _next_write_time: float = 0.0

    @classmethod
    def open(cls, path: str | PathLike[str] | None, seed: int, is_seed_fixed: bool) -> Self:
        """Load the checkpoint at `path`, or start one. Unless `is_seed_fixed`, a loaded one keeps its seed."""
        if path is None:
            return cls(seed)
        checkpoint = model_file.load(path) if Path(path).exists() else cls(seed)
        if not isinstance(checkpoint, cls):
            raise ValueError(f"{path} is a model, not a checkpoint. Pass another path as checkpoint.")
        checkpoint.path = Path(path)
        if is_seed_fixed:
            checkpoint.seed = seed
        if not checkpoint.path.parent.is_dir():
            raise ValueError(f"The directory of the checkpoint {path} does not exist.")
        return checkpoint

    @property
    def is_recording(self) -> bool:
        return bool(self.path or self.forward)

    def verify_fingerprint(self, fingerprint: list[int]) -> None:
        """Raise `ValueError` if the checkpoint belongs to a different fit."""
        if self.fingerprint not in (None, fingerprint):
            raise ValueError(
                f"The checkpoint {self.path} is of other rows, other settings or another release. "
                "Delete it to start again."
            )
        self.fingerprint = fingerprint

    def add(self, stage: int, segment: CheckpointSegment) -> None:
        if self.forward:
            self.forward(stage, segment, self.fingerprint)
            return
        self.stages[stage].append(segment)
        if time.monotonic() >= self._next_write_time:
            self.write()

    def write(self) -> None:
        if not self.path or not self.stages[0] or self.forward:
            return
        start_time = time.monotonic()
        self.stages = [[concatenate_segments(segments)] if segments else [] for segments in self.stages]
        model_file.save(self, self.path)
        interval = max(_MIN_SECONDS_BETWEEN_WRITES, _TRAINING_TO_WRITING_RATIO * (time.monotonic() - start_time))
        self._next_write_time = time.monotonic() + interval

    def _to_state(self) -> dict[str, Any]:
        stages = [[list(segment) for segment in segments] for segments in self.stages]
        return {"seed": self.seed, "fingerprint": self.fingerprint, "stages": stages}

    @classmethod
    def _from_state(cls, state: dict[str, Any]) -> Self:
        first_stage, refit = (
            [validate_attribute_types(CheckpointSegment(*values)) for values in segments]
            for segments in state["stages"]
        )
        if not all(len(segment.trees) == len(segment.is_stalled) > 0 for segment in first_stage + refit):
            raise ValueError("every checkpoint segment must have trees and an is_stalled flag for each booster")
        return cls(int(state["seed"]), list(state["fingerprint"]), [first_stage, refit])


def compute_fit_fingerprint(description: Any, table: Table, row_arrays: Sequence[Any]) -> list[int]:
    """Return checksums of the data and of the JSON-like `description`, however the rows are divided among workers.

    `row_arrays` holds further per-row values, such as the targets. None entries are skipped.
    """
    row_hashes = hash_row_indices(0, table.n_rows, get_global_row_indices()) | 1
    if isinstance(table, SparseTable):
        matrix = table.matrix
        entry_hashes = row_hashes[compute_segment_ids(matrix.indptr)] * (2 * matrix.indices.astype(np.int64) + 1)
        checksums = [_compute_checksum(matrix.data, entry_hashes)]
    else:
        checksums = [_compute_checksum(table.get_column(column), row_hashes) for column in range(table.n_columns)]
    checksums += [_compute_checksum(values, row_hashes) for values in row_arrays if values is not None]
    text = json.dumps([version("boscage"), description], default=lambda array: np.asarray(array).tolist())
    return [zlib.crc32(allreduce_sum(np.array(checksums)).tobytes()), zlib.crc32(text.encode())]


def _compute_checksum(values: Any, multipliers: Ints) -> np.int64:
    bits = np.nan_to_num(values.astype(np.float64), copy=False, nan=-np.pi).view(np.int64)
    return ((bits ^ (bits >> 32)) * multipliers).sum()
