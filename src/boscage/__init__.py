"""Ensemble learning on tabular data, built on one tree engine."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from boscage.estimators.adaboost.estimators import AdaBoostClassifier as AdaBoostClassifier
    from boscage.estimators.adaboost.estimators import AdaBoostRegressor as AdaBoostRegressor
    from boscage.estimators.auto.estimators import AutoEnsembleClassifier as AutoEnsembleClassifier
    from boscage.estimators.auto.estimators import AutoEnsembleRegressor as AutoEnsembleRegressor
    from boscage.estimators.bagging.estimators import BaggingClassifier as BaggingClassifier
    from boscage.estimators.bagging.estimators import BaggingRegressor as BaggingRegressor
    from boscage.estimators.boosting.estimators import GradientBoostingClassifier as GradientBoostingClassifier
    from boscage.estimators.boosting.estimators import GradientBoostingRegressor as GradientBoostingRegressor
    from boscage.estimators.cascade.estimator import CascadeClassifier as CascadeClassifier
    from boscage.estimators.cascade.stage import Stage as Stage
    from boscage.estimators.converted import ConvertedClassifier as ConvertedClassifier
    from boscage.estimators.converted import ConvertedRegressor as ConvertedRegressor
    from boscage.estimators.converted import convert as convert
    from boscage.estimators.forests.decision_tree import DecisionTreeClassifier as DecisionTreeClassifier
    from boscage.estimators.forests.decision_tree import DecisionTreeRegressor as DecisionTreeRegressor
    from boscage.estimators.forests.estimators import ExtraTreesClassifier as ExtraTreesClassifier
    from boscage.estimators.forests.estimators import ExtraTreesRegressor as ExtraTreesRegressor
    from boscage.estimators.forests.estimators import RandomForestClassifier as RandomForestClassifier
    from boscage.estimators.forests.estimators import RandomForestRegressor as RandomForestRegressor
    from boscage.estimators.stacking.estimators import StackingClassifier as StackingClassifier
    from boscage.estimators.stacking.estimators import StackingRegressor as StackingRegressor
    from boscage.estimators.stacking.voting import VotingClassifier as VotingClassifier
    from boscage.estimators.stacking.voting import VotingRegressor as VotingRegressor
    from boscage.export.onnx import to_onnx as to_onnx
    from boscage.formats.model_file import ModelFileError as ModelFileError
    from boscage.formats.model_file import UntrustedTypesError as UntrustedTypesError
    from boscage.formats.model_file import load as load
    from boscage.review.queue import ReviewQueue as ReviewQueue

_MODULES_BY_FAMILY = {
    "DecisionTree": "forests.decision_tree",
    "RandomForest": "forests.estimators",
    "ExtraTrees": "forests.estimators",
    "Bagging": "bagging.estimators",
    "AdaBoost": "adaboost.estimators",
    "GradientBoosting": "boosting.estimators",
    "Voting": "stacking.voting",
    "Stacking": "stacking.estimators",
    "AutoEnsemble": "auto.estimators",
    "Converted": "converted",
}
# Public names are imported on first access, so that `boscage --help` imports neither scikit-learn nor Numba.
_MODULES_BY_NAME = {
    **{
        family + suffix: f"estimators.{module}"
        for family, module in _MODULES_BY_FAMILY.items()
        for suffix in ("Classifier", "Regressor")
    },
    "CascadeClassifier": "estimators.cascade.estimator",
    "ModelFileError": "formats.model_file",
    "ReviewQueue": "review.queue",
    "Stage": "estimators.cascade.stage",
    "UntrustedTypesError": "formats.model_file",
    "convert": "estimators.converted",
    "load": "formats.model_file",
    "to_onnx": "export.onnx",
}
_PUBLIC_SUBPACKAGES = ("diagnostics", "evaluation", "plots")
__all__ = list(_MODULES_BY_NAME)


def __getattr__(name: str) -> Any:
    """Import and return the public class, function or subpackage called `name`."""
    if name == "__version__":
        return import_module("importlib.metadata").version("boscage")
    if name in _PUBLIC_SUBPACKAGES:
        return import_module(f"boscage.{name}")
    if name not in _MODULES_BY_NAME:
        raise AttributeError(f"module 'boscage' has no attribute {name!r}")
    return getattr(import_module(f"boscage.{_MODULES_BY_NAME[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
