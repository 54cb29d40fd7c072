"""Define the stacking classifier and regressor, which fit a meta-model on the outputs of heterogeneous members."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, field, replace
from functools import partial
from itertools import accumulate, compress
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import NDArray
from sklearn import get_config
from sklearn.base import ClassifierMixin, RegressorMixin
from sklearn.utils.metadata_routing import MethodMapping, process_routing
from sklearn.utils.metaestimators import available_if
from sklearn.utils.validation import check_is_fitted

from boscage.data.labels import LabelData
from boscage.data.time_order import has_explicit_times
from boscage.estimators.base import check_condition
from boscage.estimators.capabilities import ModelCapabilities, get_capabilities
from boscage.estimators.meta.cross_fit import CrossFitResult, CrossFitSpec, run_cross_fit, supports_out_of_bag
from boscage.estimators.meta.ensemble_selection import REGRESSION_LOSSES
from boscage.estimators.meta.executor import predict_in_parallel_chunks
from boscage.estimators.meta.folds import CV_CONSTRAINT, FOLD_COUNT_CONSTRAINT, Fold, restrict_folds
from boscage.estimators.meta.members import ESTIMATOR_CONSTRAINT, annotate_member_errors
from boscage.estimators.meta.outputs import RESPONSE_METHODS, predict_class_probabilities, predict_class_scores
from boscage.estimators.stacking.base import FitArguments, NamedEnsemble
from boscage.estimators.stacking.blender import Blender
from boscage.estimators.stacking.fingerprints import compute_fingerprint
from boscage.estimators.stacking.meta_features import (
    append_passthrough_columns,
    build_column_names,
    convert_to_columns,
    disambiguate_names,
    get_output_type,
    resolve_stack_method,
)
from boscage.estimators.stacking.prefit import require_held_out_rows
from boscage.estimators.validation import AUTO, BOOLEAN, NONE, StringOptions, check_parameters, resolve_seed
from boscage.formats.allowlist import is_allowlisted
from boscage.formats.serialization import register_serializable
from boscage.jit.structs import Floats, Floats2D
from boscage.objectives.regression import create_regression_objective
from boscage.parallel.thread_limits import limit_threads

_CV_WITHOUT_FOLDS = StringOptions("prefit", "in_sample")
_MAX_REUSED_FOLDS = 10  # with more folds than this, the blender's booster is cross-validated on new ones
_FINAL_ESTIMATOR_NAME = "final_estimator"
_UNSAVED_CV = "<folds, not saved>"  # stored in model files; prediction needs no folds, and `fit` rejects this value


@dataclass(eq=False, repr=False)
class Stacking(NamedEnsemble):
    """Base class of ensembles that fit a meta-model on the outputs of their members.

    final_estimator : estimator, "greedy" or None
        The meta-model. "greedy" is a weighted mean of the members. None blends the members with a linear model of their
        predictions or clipped log-odds.
    cv : int, splitter, list of (train, test), "in_sample", "prefit" or None
        The folds that produce the meta-model's training features; None means 5 shuffled folds. "in_sample" uses the
        members' outputs on their training rows, and "prefit" uses members that are already fitted on other rows.
    passthrough : bool
        Whether the meta-model also receives the columns of X.
    use_oob : bool or "auto"
        Whether Boscage's bootstrapped forests provide out-of-bag predictions instead of being fitted on the folds.
        "auto" applies this to forests of 50 trees or more, unless `cv` is a splitter; such forests without a bootstrap
        then grow about a third of their trees on each fold.
    warm_start : bool
        Whether `fit` reuses each member, and its out-of-fold predictions, if neither it nor the data has changed.

    final_estimator_ : estimator
        The fitted meta-model.
    stack_method_ : list of str
        For each of `estimators_`, the name of the method whose output the meta-model receives.
    oof_predictions_ : dict of arrays
        Each member's out-of-fold outputs by name, in row order, with NaN for a row that has none. With `cv="in_sample"`
        or `cv="prefit"`, they are the fitted member's outputs on the rows given to `fit`.
    weights_ : array
        The weight that greedy selection assigned to each of `estimators_`. It requires `final_estimator="greedy"`.
    time_column_ : str, int or None
        The sorted date column from which `fit` inferred a time order, if it did. Model files do not store it.
    """

    final_estimator: Any = None
    _: KW_ONLY
    cv: Any = None
    passthrough: bool = False
    use_oob: bool | str = "auto"
    warm_start: bool = False

    final_estimator_: Any = field(init=False)
    stack_method_: list[str] = field(init=False)
    oof_predictions_: dict[str, Floats] = field(init=False)
    time_column_: str | int | None = field(init=False)
    _output_types: list[str] = field(init=False)
    _fingerprints: dict[str, str | None] = field(init=False)

    _serialized_fields: ClassVar[dict[str, str]] = {
        **NamedEnsemble._serialized_fields,
        "final_estimator_": "final_estimator_",
        "stack_method_": "stack_method_",
        "oof_predictions_": "oof_predictions_",
        "_kinds": "_output_types",
        "_fingerprints": "_fingerprints",
    }
    _constraints: ClassVar = {
        "final_estimator": NONE | StringOptions("greedy") | ESTIMATOR_CONSTRAINT,
        "cv": CV_CONSTRAINT | _CV_WITHOUT_FOLDS,
        "passthrough": BOOLEAN,
        "use_oob": AUTO | BOOLEAN,
        "warm_start": BOOLEAN,
    }

    @property
    def weights_(self) -> Floats:
        self._require_fitted_schema()
        if not (isinstance(self.final_estimator_, Blender) and self.final_estimator_.is_greedy):
            raise AttributeError("weights_ is defined only for a stack with final_estimator='greedy'.")
        return self.final_estimator_.weights_

    def fit(
        self, X: Any, y: Any, sample_weight: Any = None, *, groups: Any = None, times: Any = None, **fit_params: Any
    ) -> Self:
        """Fit the members and the meta-model.

        `sample_weight` and `groups` apply to the folds, the members and the meta-model. With `times`, each fold trains
        on earlier rows only. Rows that are sorted by a date column have its times, unless `times=False`. A keyword
        `name__argument` goes to the member `name`.
        """
        self._validate_parameters(groups is not None, has_explicit_times(times))
        arguments = self._validate_fit_arguments(X, y, sample_weight, groups, fit_params)
        has_default_folds = FOLD_COUNT_CONSTRAINT.is_satisfied_by(self.cv)
        arguments, time_order = arguments.with_split_constraints(
            times, infers_order=has_default_folds and not self._is_oob_required()
        )
        data = arguments.data
        seed = 0 if self.random_state is None else resolve_seed(self.random_state)
        self._validate_targets(data.targets)
        folds = []
        if not _CV_WITHOUT_FOLDS.is_satisfied_by(self.cv):
            folds = data.create_folds(self.cv, data.X, groups, seed)
        stack_method = self.stack_method if isinstance(self, StackingClassifier) else "predict"
        methods = {
            name: resolve_stack_method(estimator, name, stack_method)
            for name, estimator in self._get_active_estimators().items()
        }

        results, fingerprints = self._fit_members(arguments, folds, methods, seed)
        members = {}
        outputs = {}
        for name, method in methods.items():
            member, output = results[name]
            if output is None:  # without folds, the meta-model is trained on the member's direct output
                output = self._predict_member(member, name, data.X, arguments.classes, method)
            members[name] = member
            outputs[name] = output
        output_types = [get_output_type(members[name], method, data.n_classes) for name, method in methods.items()]

        self.final_estimator_ = self._fit_final_estimator(arguments, outputs, output_types, folds, seed)
        self._store_members(arguments, members)
        self.stack_method_ = list(methods.values())
        self._output_types = output_types
        self.oof_predictions_ = outputs
        self._fingerprints = fingerprints
        self.time_column_ = time_order.column
        return self

    def transform(self, X: Any) -> Any:
        """Return the meta-features. With `passthrough`, a frame with text, categories or dates yields a frame."""
        return self._compute_meta_features(X, skip_unused_members=False)

    def get_feature_names_out(self, input_features: Any = None) -> NDArray[np.object_]:
        """Return the names of the columns of `transform`: the members' outputs, then any passthrough columns."""
        input_names = self._validate_input_features(input_features)
        passthrough_names = input_names if self.passthrough else ()
        member_names = disambiguate_names(self._build_column_names(self._get_training_columns()), passthrough_names)
        return np.array([*member_names, *passthrough_names], object)

    def get_metadata_routing(self) -> Any:
        router = super().get_metadata_routing()
        if not self._has_user_final_estimator():
            return router
        method_mapping = MethodMapping().add(caller="predict", callee="predict")
        return router.add(final_estimator=self.final_estimator, method_mapping=method_mapping)

    def _get_base_estimators(self) -> list[Any]:
        estimators = super()._get_base_estimators()
        if self.passthrough is True and self._has_user_final_estimator():
            estimators.append(self.final_estimator)
        return estimators

    def _has_user_final_estimator(self) -> bool:
        return ESTIMATOR_CONSTRAINT.is_satisfied_by(self.final_estimator)

    def _is_prefit(self, estimator: Any) -> bool:
        return (isinstance(self.cv, str) and self.cv == "prefit") or super()._is_prefit(estimator)

    def _is_oob_required(self) -> bool:
        """Return whether `use_oob` is True, as opposed to "auto" or False."""
        return bool(self.use_oob) and not AUTO.is_satisfied_by(self.use_oob)

    def _validate_parameters(self, has_groups: bool, has_times: bool) -> None:
        check_parameters(self, self._constraints)
        self._validate_estimators(allow_regressors=True)
        self._validate_estimator_type(self.final_estimator, _FINAL_ESTIMATOR_NAME)
        if self.passthrough and isinstance(self.final_estimator, str):
            raise ValueError("final_estimator='greedy' only averages the members, so it requires passthrough=False.")
        if self._is_oob_required():
            if _CV_WITHOUT_FOLDS.is_satisfied_by(self.cv):
                raise ValueError(f"use_oob=True has no effect with cv={self.cv!r}.")
            check_condition(not has_times, "use_oob=True would train on later rows. Omit either it or times.")
            check_condition(
                any(supports_out_of_bag(estimator, has_groups) for estimator in self._get_active_estimators().values()),
                "use_oob=True requires a member that is a Boscage forest with bootstrap=True.",
            )

    def _validate_targets(self, targets: NDArray[Any]) -> None:
        """Raise `ValueError` if the meta-model's loss does not apply to `targets`. The default accepts any."""

    def _fit_members(
        self, arguments: FitArguments, folds: list[Fold], methods: dict[str, str], seed: int
    ) -> tuple[dict[str, CrossFitResult], dict[str, str | None]]:
        """Return each member's result, and a fingerprint of all the inputs of each member that is not prefit.

        A warm start reuses the previous result of a member whose fingerprint is unchanged.
        """
        results = {}
        unfitted_estimators = {}
        for name, estimator in self._get_active_estimators().items():
            if self._is_prefit(estimator):
                with annotate_member_errors(estimator, name, "serve as a prefit member"):
                    check_is_fitted(estimator)
                results[name] = CrossFitResult(estimator, None)
            else:
                unfitted_estimators[name] = estimator

        data_fingerprint = None
        if unfitted_estimators:
            data_fingerprint = compute_fingerprint(vars(arguments.data), arguments.classes, self.cv, seed)
        fingerprints = {}
        specs = []
        for name, estimator in self._clone_estimators(unfitted_estimators, arguments.classes).items():
            spec = arguments.create_cross_fit_spec(name, estimator, folds=folds, method=methods[name])
            spec = self._apply_approximations(spec)
            fingerprint = data_fingerprint and compute_fingerprint(
                data_fingerprint, estimator, spec.data.params, spec.method, spec.uses_out_of_bag, spec.fold_parameters
            )
            fingerprints[name] = fingerprint
            if self._is_warm_start() and fingerprint and fingerprint == self._fingerprints.get(name):
                results[name] = CrossFitResult(self._members[name], self.oof_predictions_[name])
            else:
                specs.append(spec)
        return results | run_cross_fit(specs, self.n_jobs, bool(self.verbose)), fingerprints

    def _apply_approximations(self, spec: CrossFitSpec) -> CrossFitSpec:
        """Return `spec` with cheaper held-out predictions. With the user's folds, only `use_oob=True` enables any."""
        if self._is_oob_required() and spec.can_use_out_of_bag():
            return replace(spec, folds=[], uses_out_of_bag=True)
        if FOLD_COUNT_CONSTRAINT.is_satisfied_by(self.cv):
            return spec.with_approximations(include_forests=bool(self.use_oob))
        return spec

    def _fit_final_estimator(
        self, arguments: FitArguments, outputs: dict[str, Floats], output_types: list[str], folds: list[Fold], seed: int
    ) -> Any:
        """Return the meta-model, fitted on the rows that have a positive weight and an output from every member."""
        data = arguments.data
        member_columns = _convert_outputs_to_columns(outputs, output_types)
        meta_features = np.hstack(list(member_columns.values()))
        is_kept = ~np.isnan(sum(columns[:, 0] for columns in member_columns.values()))
        if data.weights is not None:
            is_kept &= data.weights > 0
        check_condition(is_kept.any(), "No row with a positive weight has an output from every member. Change cv.")
        for name, estimator in self._get_active_estimators().items():
            if self._is_prefit(estimator) and not (isinstance(self.cv, str) and self.cv == "in_sample"):
                require_held_out_rows(estimator, name, data.X, is_kept)
        if self.passthrough:
            names = self._build_column_names(member_columns)
            meta_features = append_passthrough_columns(meta_features, names, data.X, arguments.schema)
        data = replace(data, X=meta_features)
        if not is_kept.all():
            data = data.select_rows(np.flatnonzero(is_kept))

        with limit_threads(self.n_jobs) as core_count:
            if self._has_user_final_estimator():
                clones = self._clone_estimators({_FINAL_ESTIMATOR_NAME: self.final_estimator}, arguments.classes)
                return data.fit_clone(clones[_FINAL_ESTIMATOR_NAME], _FINAL_ESTIMATOR_NAME, core_count)
            loss = self.loss if isinstance(self, StackingRegressor) else "log_loss"
            blender = Blender(output_types, data.n_classes, loss, is_greedy=self.final_estimator == "greedy")
            for (name, columns), expected in zip(member_columns.items(), blender.meta_feature_counts, strict=True):
                if columns.shape[1] != expected:
                    raise ValueError(
                        f"Member {name!r} returns {columns.shape[1]} columns, but the built-in meta-model expects "
                        f"{expected}. Pass an estimator as final_estimator."
                    )
            reuses_folds = self.passthrough and len(folds) <= _MAX_REUSED_FOLDS
            return blender.fit_dataset(data, restrict_folds(folds, is_kept) if reuses_folds else [], seed, core_count)

    def _get_training_columns(self) -> dict[str, Floats2D]:
        """Return the meta-feature columns of each member on the training rows."""
        return _convert_outputs_to_columns(self.oof_predictions_, self._output_types)

    def _build_column_names(self, member_columns: dict[str, Floats2D]) -> list[str]:
        column_counts = [columns.shape[1] for columns in member_columns.values()]
        return build_column_names(type(self).__name__, list(member_columns), column_counts)

    def _compute_meta_features(self, X: Any, skip_unused_members: bool = True) -> Any:
        """Return the meta-features of `X`. With `skip_unused_members`, members that the blender ignores yield zeros."""
        self._require_fitted_schema()
        methods = dict(zip(self._members, self.stack_method_, strict=True))
        output_types = dict(zip(self._members, self._output_types, strict=True))
        is_for_blender = skip_unused_members and isinstance(self.final_estimator_, Blender)
        if is_for_blender:
            methods = dict(compress(methods.items(), self.final_estimator_.used_member_mask))
        training_columns = self._get_training_columns()
        column_counts = {name: columns.shape[1] for name, columns in training_columns.items()}
        column_stops = dict(zip(column_counts, accumulate(column_counts.values()), strict=True))
        n_columns = sum(column_counts.values())
        # The blender reads column by column, and single-column outputs are written that way.
        is_column_major = is_for_blender or n_columns == len(column_counts)

        meta_features = None
        for name, output in zip(methods, self._iterate_member_outputs(X, methods), strict=True):
            if meta_features is None:
                meta_features = np.zeros((len(output), n_columns), order="F" if is_column_major else "C")
            columns = convert_to_columns(output, output_types[name])
            if columns.shape[1:] != (column_counts[name],):
                raise ValueError(
                    f"Member {name!r} returns {columns.shape[1]} columns, but returned {column_counts[name]} in fit."
                )
            meta_features[:, column_stops[name] - column_counts[name] : column_stops[name]] = columns
        assert meta_features is not None
        if not self.passthrough:
            return meta_features
        names = self._build_column_names(training_columns)
        return append_passthrough_columns(meta_features, names, self._align_input(X), self.schema_)

    def _apply_final_estimator(self, X: Any, predict: Callable[[Any, Any], Any]) -> Any:
        """Return `predict(final_estimator_, meta_features)` for the rows of `X`."""
        models = self.estimators_
        final_estimator = self.final_estimator_
        if not isinstance(final_estimator, Blender) or final_estimator.booster_weight_:
            models = [*models, final_estimator]
        return predict_in_parallel_chunks(
            lambda chunk: predict(final_estimator, self._compute_meta_features(chunk)), X, models, self.n_jobs
        )

    def _predict_with_params(self, X: Any, params: dict[str, Any]) -> Any:
        """Return the meta-model's `predict` for `X`, passing `params` to it."""
        if not params:
            return self._apply_final_estimator(X, lambda estimator, meta_features: estimator.predict(meta_features))
        meta_features = self._compute_meta_features(X)
        if isinstance(self.final_estimator_, Blender):
            raise ValueError(
                f"The built-in meta-model does not accept {', '.join(params)}. Pass an estimator as final_estimator."
            )
        if get_config()["enable_metadata_routing"]:
            params = process_routing(self, "predict", **params).final_estimator.predict
        return self.final_estimator_.predict(meta_features, **params)

    def _has_final_estimator_method(self, method: str) -> bool:
        """Return whether the meta-model has `method`. None and "greedy" denote the blender, which has all of them."""
        final_estimator = vars(self).get("final_estimator_", self.final_estimator)
        return hasattr(final_estimator, method) or not hasattr(final_estimator, "predict")

    def _to_state(self) -> dict[str, Any]:
        """Return the state, omitting a `cv` that is a list of folds or a splitter that `load` would not trust."""
        state = super()._to_state()
        cv_class = type(self.cv)
        is_trusted_splitter = is_allowlisted("ObjectNode", f"{cv_class.__module__}.{cv_class.__name__}", False)
        if not is_trusted_splitter and not (FOLD_COUNT_CONSTRAINT | _CV_WITHOUT_FOLDS).is_satisfied_by(self.cv):
            state["parameters"]["cv"] = _UNSAVED_CV
        return state

    def _validate_loaded_state(self) -> None:
        super()._validate_loaded_state()
        final_estimator = self.final_estimator_
        check_condition(hasattr(final_estimator, "predict"), "final_estimator_ has no predict method")
        check_condition(
            list(self.oof_predictions_) == list(self._members), "the keys of oof_predictions_ must be the member names"
        )
        check_condition(
            len(self.stack_method_) == len(self._output_types) == len(self._members),
            "stack_method_ and the output types must have one entry for each member",
        )
        check_condition(set(self.stack_method_) <= set(RESPONSE_METHODS), "stack_method_ contains an unknown method")
        # Unpacking each shape also rejects predictions that have more than two dimensions.
        column_counts = [column_count for _, column_count in map(np.shape, self._get_training_columns().values())]
        if isinstance(final_estimator, Blender):
            check_condition(
                (final_estimator.meta_feature_counts, final_estimator.n_classes) == (column_counts, len(self._classes)),
                "the blender's columns and classes do not match those of the members",
            )


@register_serializable("StackingClassifier")
@dataclass(eq=False, repr=False, kw_only=True)
class StackingClassifier(ClassifierMixin, Stacking):
    """A stack of arbitrary classifiers, with a meta-model that is fitted on their out-of-fold outputs.

    stack_method : "auto", "predict_proba", "decision_function" or "predict"
        The member method whose output the meta-model receives. "auto" selects the first of these that a member
        implements, and "predict" yields class indices.

    classes_ : array
        The class labels, sorted.
    """

    stack_method: str = "auto"

    _constraints: ClassVar = Stacking._constraints | {"stack_method": StringOptions("auto", *RESPONSE_METHODS)}

    @property
    def classes_(self) -> NDArray[Any]:
        self._require_fitted_schema()
        return self._classes

    def predict(self, X: Any, **predict_params: Any) -> NDArray[Any]:
        """Return the class that the meta-model predicts. `predict_params` go to its `predict`."""
        return self.classes_.take(np.ravel(self._predict_with_params(X, predict_params)).astype(np.intp))

    @available_if(lambda self: self._has_final_estimator_method("predict_proba"))
    def predict_proba(self, X: Any) -> Floats2D:
        """Return the probability of each class, in the order of `classes_`."""
        return self._apply_final_estimator(X, partial(predict_class_probabilities, n_classes=len(self.classes_)))

    @available_if(lambda self: self._has_final_estimator_method("decision_function"))
    def decision_function(self, X: Any) -> Any:
        """Return the meta-model's class scores. It requires a meta-model that has `decision_function`."""
        return self._apply_final_estimator(X, partial(predict_class_scores, n_classes=len(self.classes_)))

    def _get_capabilities(self) -> ModelCapabilities:
        has_probabilities = get_capabilities(self.final_estimator_).has_probabilities
        return replace(super()._get_capabilities(), has_probabilities=has_probabilities)


@register_serializable("StackingRegressor")
@dataclass(eq=False, repr=False, kw_only=True)
class StackingRegressor(RegressorMixin, Stacking):
    """A stack of arbitrary regressors, with a meta-model that is fitted on their out-of-fold predictions.

    loss : "squared_error", "absolute_error", "poisson", "gamma" or "tweedie"
        The loss that the default and the greedy meta-model minimize.
    """

    loss: str = "squared_error"

    _constraints: ClassVar = Stacking._constraints | {"loss": StringOptions(*REGRESSION_LOSSES)}

    def predict(self, X: Any, **predict_params: Any) -> Any:
        """Return the meta-model's predictions. `predict_params`, such as `return_std`, go to its `predict`."""
        return self._predict_with_params(X, predict_params)

    def _get_capabilities(self) -> ModelCapabilities:
        return replace(super()._get_capabilities(), output_count=get_capabilities(self.final_estimator_).output_count)

    def _validate_targets(self, targets: NDArray[Any]) -> None:
        if self.loss != "squared_error" and self._has_user_final_estimator():
            raise ValueError(
                f"loss={self.loss!r} applies only if final_estimator is None or 'greedy'. "
                "Set the loss on final_estimator instead."
            )
        create_regression_objective(self.loss).validate_labels(LabelData(targets))


def _convert_outputs_to_columns(outputs: dict[str, Floats], output_types: list[str]) -> dict[str, Floats2D]:
    """Return the meta-feature columns of each member's output, by member name."""
    return {
        name: convert_to_columns(output, output_type)
        for (name, output), output_type in zip(outputs.items(), output_types, strict=True)
    }
