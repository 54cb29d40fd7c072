"""The parameters of LightGBM, XGBoost and scikit-learn's boosters, and hints at their equivalents."""

from collections.abc import Iterable
from typing import Any, Self

_NAMES_BY_HINT = {
    "use n_estimators": "max_iter num_iterations num_boost_round",
    "use learning_rate": "eta",
    "use loss": "objective",
    "use quantile, or reg_alpha for XGBoost's L1 penalty": "alpha",
    "use quantile": "quantile_alpha",
    "use power": "tweedie_variance_power",
    "use max_leaf_nodes": "num_leaves max_leaves",
    "use min_samples_leaf": "min_child_samples min_data_in_leaf min_samples_split min_weight_fraction_leaf",
    "use subsample, which samples in every round": "bagging_fraction bagging_freq subsample_freq",
    "use colsample_bytree": "feature_fraction",
    "use colsample_bynode": "feature_fraction_bynode max_features",
    "use reg_alpha": "lambda_l1",
    "use reg_lambda": "lambda lambda_l2 l2_regularization",
    "use path_smoothing": "path_smooth",
    "use max_bins": "max_bin",
    "use categorical_features": "categorical_feature feature_types",
    "use monotonic_cst": "monotone_constraints",
    "use interaction_cst": "interaction_constraints",
    "use class_weight": "scale_pos_weight is_unbalance",
    "use n_iter_no_change": "early_stopping_round early_stopping_rounds",
    "use device": "device_type gpu_id gpu_device_id",
    "use n_jobs": "nthread num_threads",
    "use random_state": "seed",
    "use verbose": "verbosity",
    "raise min_samples_leaf or reg_lambda": (
        "min_child_weight min_sum_hessian_in_leaf gamma min_split_gain min_gain_to_split min_impurity_decrease"
    ),
    "omit it, as early stopping monitors the loss": "eval_metric metric scoring",
    "omit it": ("boosting_type booster tree_method enable_categorical importance_type num_class subsample_for_bin"),
}
PARAMETER_HINTS = {name: hint for hint, names in _NAMES_BY_HINT.items() for name in names.split()}


class ParameterHintMixin:
    """Rejects other libraries' parameters with a hint.

    They are not translated, because few have exactly the same meaning and `get_params` must return what was set.
    """

    def __new__(cls, *_: Any, **parameters: Any) -> Self:
        _reject_foreign_parameters(cls, parameters, TypeError)
        return super().__new__(cls)

    def set_params(self, **parameters: Any) -> Self:
        _reject_foreign_parameters(type(self), parameters, ValueError)
        return super().set_params(**parameters)  # type: ignore[misc]


def _reject_foreign_parameters(cls: Any, names: Iterable[str], error_class: type[Exception]) -> None:
    # A user's subclass may define a parameter with such a name.
    foreign_names = [name for name in names if name in PARAMETER_HINTS and name not in cls._get_param_names()]
    if foreign_names:
        hints = " ".join(f"For {name}, {PARAMETER_HINTS[name]}." for name in foreign_names)
        raise error_class(f"{cls.__name__} does not take {', '.join(foreign_names)}. {hints}")
