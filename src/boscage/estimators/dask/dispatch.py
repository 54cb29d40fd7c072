"""Dispatch an estimator's `fit`, `score` and row-wise prediction methods on the type of `X`.

Dask is not imported until `X` is a Dask collection.
"""

import inspect
from collections.abc import Callable
from functools import wraps
from typing import Any

from sklearn.utils.metaestimators import available_if

from boscage.estimators.dask.arguments import is_dask_collection

_ROW_WISE_METHODS = (
    "predict",
    "predict_proba",
    "predict_log_proba",
    "decision_function",
    "predict_quantiles",
    "predict_interval",
    "shap_values",
    "decide",
)


def route_dask_input(cls: Any) -> None:
    """Wrap `score`, and those of `fit` and `_ROW_WISE_METHODS` that `cls` itself defines, to accept a Dask `X`."""
    for name in {"fit", *_ROW_WISE_METHODS} & vars(cls).keys():
        method = vars(cls)[name]
        if inspect.isfunction(method):
            setattr(cls, name, _wrap_method(cls, name, method))
        else:  # an `available_if` descriptor: the method exists only if the members have it
            make_conditional = available_if(lambda model, get_method=method.__get__: get_method(model, cls))
            setattr(cls, name, make_conditional(_wrap_method(cls, name, method.__wrapped__)))
    if hasattr(cls, "score") and not hasattr(cls.score, "__wrapped__"):  # inherited from a scikit-learn mixin
        cls.score = _wrap_method(cls, "score", cls.score)


def _wrap_method(cls: type, name: str, method: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(method)
    def dispatch_call(self: Any, X: Any, *arguments: Any, **keywords: Any) -> Any:
        if not is_dask_collection(X):
            return method(self, X, *arguments, **keywords)
        bound = inspect.signature(method).bind(self, X, *arguments, **keywords)
        # The first two arguments are `self` and `X`.
        named_arguments = dict(zip(list(bound.arguments)[2:], bound.args[2:], strict=False)) | bound.kwargs
        return _call_on_dask(self, cls, name, X, named_arguments)

    return dispatch_call


def _call_on_dask(model: Any, cls: type, name: str, X: Any, arguments: dict[str, Any]) -> Any:
    """Run the method `name` of `cls` on the Dask collection `X`. The modules that do so import Dask."""
    if name == "fit":
        from boscage.estimators.dask.fit import fit_on_cluster

        return fit_on_cluster(model, cls, X, arguments)

    from boscage.estimators.dask.predict import predict_lazily, score_by_partition

    if name == "score":
        return score_by_partition(model, X, arguments)
    return predict_lazily(model, cls, name, X, arguments)
