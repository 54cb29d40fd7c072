"""The resolved configuration of a boosting fit."""

from dataclasses import dataclass
from typing import Any

from boscage.estimators.boosting.parameters import (
    MULTI_OUTPUT_TREE,
    ONE_OUTPUT_PER_TREE,
    PARAMETER_CONSTRAINTS,
    BoostingParameters,
)
from boscage.estimators.validation import AUTO
from boscage.training.gbdt.params import BoosterParams

# Keys of the public and stored `settings_` that are not parameters, and the fields that they come from.
_EXTRA_SETTINGS = {
    "level_smoothing": "category_smoothing",
    "level_penalty": "category_penalty",
    "first_leaf_nodes": "first_leaf_nodes",
    "balanced_bins": "has_balanced_bins",
}


@dataclass(frozen=True, kw_only=True)
class BoostingConfig(BoosterParams):
    """The estimator's parameters with every "auto" replaced by a value."""

    n_estimators: int
    max_bins: int
    derive_features: bool
    early_stopping: bool
    validation_fraction: float
    n_folds: int
    refit: bool
    n_iter_no_change: int
    tol: float
    warm_start: bool
    verbose: bool | int
    multi_strategy: str | None  # None for a regressor
    corrects_intercept: bool  # whether to apply the objective's intercept correction and calibration shift
    has_balanced_bins: bool  # whether binning gives more weight to rare classes

    def to_settings(self) -> dict[str, Any]:
        """Return the estimator's attribute `settings_`."""
        settings = {name: getattr(self, name) for name in PARAMETER_CONSTRAINTS if name != "device"}
        if self.multi_strategy is not None:
            settings["multi_strategy"] = self.multi_strategy
        return settings | {key: getattr(self, name) for key, name in _EXTRA_SETTINGS.items()}


def validate_config(config: BoostingConfig, user: BoostingParameters, has_eval_set: bool, first_iteration: int) -> None:
    """Reject parameters that contradict each other or could have no effect."""
    if not (config.early_stopping or AUTO.is_satisfied_by(user.n_iter_no_change)):
        raise ValueError(
            f"n_iter_no_change={user.n_iter_no_change} has no effect with early_stopping=False. Omit one of the two."
        )
    if has_eval_set or not config.early_stopping:
        fix = "Omit one of the two." if has_eval_set else "Set early_stopping=True."
        for name in "validation_fraction", "n_folds":
            value = getattr(user, name)
            if value and not AUTO.is_satisfied_by(value):
                raise ValueError(f"{name}={value!r} applies only to early stopping without an eval_set. {fix}")
    if config.refit and not config.early_stopping:
        raise ValueError("refit=True applies only to early stopping. Set early_stopping=True.")
    if config.n_folds * config.validation_fraction > 1 + 1e-9:
        raise ValueError(
            "n_folds * validation_fraction must be at most 1; "
            f"got n_folds={config.n_folds}, validation_fraction={config.validation_fraction}."
        )
    if config.n_folds > 1 and not config.refit:
        raise ValueError(f"n_folds={config.n_folds} requires refit=True; got refit={config.refit}.")
    if config.warm_start and (config.refit or config.derive_features):
        raise ValueError(
            "A warm start requires refit=False and derive_features=False; "
            f"got refit={config.refit}, derive_features={config.derive_features}."
        )
    if config.line_search and config.multi_strategy == MULTI_OUTPUT_TREE:
        raise ValueError(f"line_search needs multi_strategy={ONE_OUTPUT_PER_TREE!r}; got {MULTI_OUTPUT_TREE!r}.")
    if first_iteration and config.n_estimators <= first_iteration:
        raise ValueError(
            f"A warm start needs n_estimators above {first_iteration}, the number of fitted rounds; "
            f"got {config.n_estimators}."
        )
