"""Define the two families of meta-estimators: those with named members, and those that clone one base estimator."""

from typing import Any, ClassVar, Self

from boscage.data.schema import EncodedTable
from boscage.estimators.explain import Explainable
from boscage.estimators.forests.decision_tree import DecisionTreeClassifier, DecisionTreeRegressor
from boscage.estimators.meta.members import MetaEstimator, get_estimator_tags

_OPPOSITE_ESTIMATOR_TYPE = {"classifier": "regressor", "regressor": "classifier"}


class NamedEstimatorsMixin(MetaEstimator):
    """Exposes named base estimators to `get_params` and `set_params` as `name` and `name__parameter`."""

    _estimators_parameter_name: ClassVar[str]  # the constructor parameter that lists the base estimators

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """Return the parameters. With `deep`, include each member as `name` and its parameters as `name__parameter`."""
        params = super().get_params(deep=deep)
        if deep:
            for name, estimator in self._get_named_estimators():
                params[name] = estimator
                if hasattr(estimator, "get_params") and not isinstance(estimator, type):
                    params |= {f"{name}__{key}": value for key, value in estimator.get_params().items()}
        return params

    def set_params(self, **params: Any) -> Self:
        # The order matters: first the list, then the members that are replaced by name, then nested parameters.
        list_parameter = self._estimators_parameter_name
        if list_parameter in params:
            setattr(self, list_parameter, params.pop(list_parameter))
        replacements = {name: params.pop(name) for name, _ in self._get_named_estimators() if name in params}
        if replacements:
            setattr(self, list_parameter, self._build_estimator_list(replacements))
        return super().set_params(**params)

    def _get_named_estimators(self) -> list[tuple[str, Any]]:
        """Return the (name, base estimator) pairs, or [] if the parameter is malformed, since only `fit` may raise."""
        raise NotImplementedError

    def _build_estimator_list(self, replacements: dict[str, Any]) -> list[Any]:
        """Return a new value of the list parameter, with the base estimators named in `replacements` replaced."""
        return [(name, replacements.get(name, estimator)) for name, estimator in self._get_named_estimators()]

    def _validate_estimator_names(self) -> None:
        """Raise `ValueError` if a member's name is duplicated or is ambiguous in `set_params`."""
        names = [name for name, _ in self._get_named_estimators()]
        constructor_parameters = self.get_params(deep=False)
        for name in names:
            if names.count(name) > 1:
                raise ValueError(f"Two members are named {name!r}. Give each a name of its own.")
            if "__" in name or name in constructor_parameters:
                raise ValueError(
                    f"A member cannot be named {name!r}, because set_params would interpret it as a parameter. "
                    "Rename it, avoiding '__' and the names of constructor parameters."
                )


class HomogeneousEnsemble(MetaEstimator, Explainable):
    """Base class of bagging and AdaBoost, in which every member is a clone of one base estimator.

    estimator_ : estimator
        The base estimator from which the members are cloned.
    """

    estimator: Any

    @property
    def estimator_(self) -> Any:
        self._require_fitted_schema()
        return self._get_base_estimator()

    def _create_default_estimator(self) -> Any:
        """Return the base estimator for `estimator=None`."""
        raise NotImplementedError

    def _get_base_estimator(self) -> Any:
        return self._create_default_estimator() if self.estimator is None else self.estimator

    def _get_base_estimators(self) -> list[Any]:
        return [self._get_base_estimator()]

    def _validate_estimator_type(self, expected_type: str) -> None:
        """Raise `ValueError` if `estimator` is tagged as a regressor where a classifier is expected, or vice versa."""
        opposite_type = _OPPOSITE_ESTIMATOR_TYPE[expected_type]
        if get_estimator_tags(self.estimator).estimator_type == opposite_type:
            class_name = type(self).__name__
            alternative = class_name.replace(expected_type.title(), opposite_type.title())
            raise ValueError(
                f"{class_name}'s estimator must be a {expected_type}, but {type(self.estimator).__name__} is a "
                f"{opposite_type}. Choose another estimator, or use {alternative}."
            )


def can_share_bins(base_estimator: Any, X: Any) -> bool:
    """Return whether the members are Boscage decision trees, so that `X` can be binned once for all of them."""
    return type(base_estimator) in (DecisionTreeClassifier, DecisionTreeRegressor) and isinstance(X, EncodedTable)
