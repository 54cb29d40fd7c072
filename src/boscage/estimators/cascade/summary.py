"""Describe the result of a cascade's calibration, as data that also prints as a text report.

The keys of `CascadeSummary.to_dict` are both public JSON keys and keys of the model file. Each class lists them in
`_serialized_fields`, except `Curve` and `ProportionInterval`, all of whose field names are public.
"""

from dataclasses import asdict, dataclass
from textwrap import fill
from typing import Any, ClassVar, Self

from boscage.formats.serialization import SerializedFieldsMixin
from boscage.metrics.binomial import ProportionInterval
from boscage.utils.formatting import format_percent

_LABEL_WIDTH = 18
_LINE_WIDTH = 100


@dataclass(frozen=True)
class StageSummary(SerializedFieldsMixin):
    """One stage's counts of calibration rows. Each row that reaches it is cleared, flagged, unscored or passed on."""

    name: str
    threshold: float  # the stage clears the scores below this
    cost: float | None
    n_reached: int
    n_cleared: int
    n_flagged: int
    n_unscored: int
    n_passed: int  # to the next stage, or from the last stage to review
    n_missed: int  # the positives among the cleared rows
    pass_rate: float | None  # 1 - n_cleared / n_reached; None if n_reached is 0
    load_alone: float  # the review load with this stage as the only model, at the same number of misses

    _serialized_fields: ClassVar[dict[str, str]] = {
        "name": "name",
        "threshold": "threshold",
        "cost": "cost",
        "n_reached": "n_reached",
        "n_cleared": "n_cleared",
        "n_flagged": "n_flagged",
        "n_unscored": "n_unscored",
        "n_passed": "n_passed",
        "n_missed": "n_missed",
        "pass_rate": "pass_rate",
        "load_alone": "load_alone",
    }


@dataclass(frozen=True)
class Curve:
    """The results at other thresholds that calibration could have chosen. The bounds hold pointwise, not jointly."""

    miss_rate: list[float]
    miss_rate_bound: list[float]
    review_load: list[float]
    load_alone: list[float]  # of the best single stage


@dataclass(frozen=True, repr=False)
class CascadeSummary(SerializedFieldsMixin):
    """The miss rate bound, the review load and each stage's counts, on the calibration rows.

    With groups, `n_positives` and `n_missed` count one random positive of each group.
    """

    goal: str  # the parameter that set the thresholds: "max_miss_rate", "review_budget" or "thresholds"
    pos_label: Any
    confidence: float
    miss_rate_bound: float
    miss_rate: float
    n_rows: int
    n_positives: int
    n_missed: int
    by_groups: bool
    review_load: ProportionInterval
    flag_threshold: float | None
    false_alarm_bound: float | None
    flagged: ProportionInterval | None
    cost_per_row: float | None  # None unless a stage has a cost
    stages: list[StageSummary]
    best_single: str
    best_single_load: float
    curve: Curve

    _serialized_fields: ClassVar[dict[str, str]] = {
        "goal": "goal",
        "pos_label": "pos_label",
        "confidence": "confidence",
        "miss_rate_bound": "miss_rate_bound",
        "miss_rate": "miss_rate",
        "n_rows": "n_rows",
        "n_positives": "n_positives",
        "n_missed": "n_missed",
        "by_groups": "by_groups",
        "review_load": "review_load",
        "flag_threshold": "flag_threshold",
        "false_alarm_bound": "false_alarm_bound",
        "flagged": "flagged",
        "cost_per_row": "cost_per_row",
        "stages": "stages",
        "best_single": "best_single",
        "best_single_load": "best_single_load",
        "curve": "curve",
    }

    @property
    def assumptions(self) -> str:
        """The conditions of the bound, for end users. The text is also written to model files."""
        units = "Groups" if self.by_groups else "Rows"
        sentences = [
            f"{units} to come are drawn like the calibration {units.lower()}, independently and with no drift, and no "
            "stage has learned from the calibration rows."
        ]
        if self.by_groups:
            sentences.append("The miss rate is averaged over groups, so a large group counts as much as a small one.")
        sentences.append(
            "The bound is on the long-run rate, not on each batch, and holds for this one calibration, not for the "
            "best of several."
        )
        return " ".join(sentences)

    def to_dict(self) -> dict[str, Any]:
        """Return the fields and `assumptions` as JSON-serializable values."""
        return self._to_state() | {
            "review_load": asdict(self.review_load),
            "flagged": None if self.flagged is None else asdict(self.flagged),
            "stages": [stage._to_state() for stage in self.stages],
            "curve": asdict(self.curve),
            "assumptions": self.assumptions,
        }

    @classmethod
    def from_dict(cls, fields: dict[str, Any]) -> Self:
        """Build a summary from the output of `to_dict`."""
        nested_fields = {
            "review_load": ProportionInterval(**fields["review_load"]),
            "flagged": None if fields["flagged"] is None else ProportionInterval(**fields["flagged"]),
            "stages": [StageSummary._from_state(stage) for stage in fields["stages"]],
            "curve": Curve(**fields["curve"]),
        }
        return cls._from_state(fields | nested_fields)

    def __repr__(self) -> str:
        confidence = f"at {format_percent(self.confidence)} confidence"
        units = "groups" if self.by_groups else "positives"
        entries = {
            "Positive class": repr(self.pos_label),
            "Miss rate": f"at most {format_percent(self.miss_rate_bound)}, {confidence}",
            "Measured": f"{format_percent(self.miss_rate)} missed: {self.n_missed:,} of {self.n_positives:,} {units}",
            "Review load": str(self.review_load),
            "Best stage alone": f"{format_percent(self.best_single_load)} ({self.best_single})",
        }
        if self.false_alarm_bound is not None:
            entries["Flagged"] = str(self.flagged)
            entries["False alarms"] = f"at most {format_percent(self.false_alarm_bound)} of the negatives, {confidence}"
        if self.cost_per_row is not None:
            full_cost = sum(stage.cost or 0 for stage in self.stages)
            entries["Cost per row"] = f"{self.cost_per_row:.3g}, against {full_cost:.3g} if every stage saw every row"
        lines = [label.ljust(_LABEL_WIDTH) + text for label, text in entries.items()]
        assumptions = fill(f"Assumes: {self.assumptions}", _LINE_WIDTH)
        return "\n".join([*lines, "", *self._format_stage_table(), "", assumptions])

    def _format_stage_table(self) -> list[str]:
        """Return the aligned lines of the stages' counts. Columns "flagged" and "unscored" are omitted if all 0."""
        counts = {
            "reached": [stage.n_reached for stage in self.stages],
            "cleared": [stage.n_cleared for stage in self.stages],
            "missed": [stage.n_missed for stage in self.stages],
            "flagged": [stage.n_flagged for stage in self.stages],
            "unscored": [stage.n_unscored for stage in self.stages],
            "passed": [stage.n_passed for stage in self.stages],
        }
        for heading in "flagged", "unscored":
            if not any(counts[heading]):
                del counts[heading]
        rows = [["stage", "clears below", *counts]]
        for index, stage in enumerate(self.stages):
            rows.append([stage.name, f"{stage.threshold:.3g}", *(f"{column[index]:,}" for column in counts.values())])
        name_width, *value_widths = (max(map(len, column)) for column in zip(*rows, strict=True))
        return ["  ".join([name.ljust(name_width), *map(str.rjust, values, value_widths)]) for name, *values in rows]
