"""The values of the option --task."""

from enum import StrEnum


class TaskType(StrEnum):
    """The values of `--task`."""

    CLASSIFICATION = "classification"
    REGRESSION = "regression"
