"""scikit-learn estimators that train any module on any loss with `erm.fit`."""

import inspect
from collections.abc import Callable
from dataclasses import replace
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from torch_erm import losses, penalties
from torch_erm.extras import require
from torch_erm.hypotheses import Affine
from torch_erm.losses import LossLike, Target
from torch_erm.problem.modules import snapshot
from torch_erm.solvers import Solver
from torch_erm.training.environment import Device, resolve_device, seeded
from torch_erm.training.fit import fit
from torch_erm.training.inputs import PROBE_ROWS, output_shape, read_inputs
from torch_erm.training.options import Init
from torch_erm.training.saving.calls import without_data
from torch_erm.training.task import check_module

require("sklearn", "sklearn")

from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin  # noqa: E402
from sklearn.utils import check_random_state, metaestimators, multiclass, validation  # noqa: E402

__all__ = ["ERMClassifier", "ERMRegressor"]

Array = NDArray[Any]
# `fit` and `predict` look for NaN themselves, and name its row and column.
_ROWS: dict[str, Any] = {"accept_sparse": "csr", "allow_nd": True, "ensure_all_finite": False}
_PASSED_ON = ("constraint", "solver", "restarts", "init", "tol", "max_steps", "log_dir", "device")
_LIKELIHOODS = {
    *("logistic", "cross_entropy"),
    *("BCELoss", "BCEWithLogitsLoss", "CrossEntropyLoss", "NLLLoss"),
}


class _Estimator(BaseEstimator):  # type: ignore[misc]
    def __init__(
        self,
        model: nn.Module | Callable[..., nn.Module] | None = None,
        loss: LossLike | None = None,
        *,
        penalty: Any = "auto",
        constraint: Any = None,
        solver: Solver[Any] | None = None,
        restarts: int | None = None,
        init: Init = "fresh",
        tol: float | None = None,
        max_steps: int | None = None,
        log_dir: str | None = None,
        device: Device = None,
        random_state: Any = 0,
    ) -> None:
        self.model = model
        self.loss = loss
        self.penalty = penalty
        self.constraint = constraint
        self.solver = solver
        self.restarts = restarts
        self.init = init
        self.tol = tol
        self.max_steps = max_steps
        self.log_dir = log_dir
        self.device = device
        self.random_state = random_state

    @property
    def model_(self) -> nn.Module:
        """The fitted module."""
        return self.result_.model

    @property
    def coef_(self) -> Array:
        """The weights of an `Affine` or `nn.Linear` model."""
        return self._per_output(self._linear().weight)

    @property
    def intercept_(self) -> Array:
        weight, bias = self._linear().weight, self._linear().bias
        return self._per_output(weight.new_zeros(len(weight)) if bias is None else bias)

    def _per_output(self, values: Tensor) -> Array:
        return values.numpy(force=True)

    def _linear(self) -> Affine | nn.Linear:
        validation.check_is_fitted(self)
        if not isinstance(self.model_, Affine | nn.Linear):
            raise AttributeError("only an Affine or nn.Linear model has coef_ and intercept_")
        return self.model_

    def _seed(self) -> int:
        if hasattr(self.random_state, "__index__"):
            return self.random_state
        return int(check_random_state(self.random_state).randint(2**31 - 1))

    def _module(self, in_features: int, out_features: int, seed: int) -> nn.Module:
        """A module of this fit's own."""
        if isinstance(self.model, nn.Module):
            return snapshot(self.model)
        build: Any = self.model or (lambda inputs, outputs: Affine(inputs, outputs).double())
        if not callable(build):
            raise TypeError(
                "model must be a torch.nn.Module, or a function (in_features, out_features) that "
                f"makes one, not {build!r}"
            )
        sizes = {"in_features": in_features, "out_features": out_features}
        by_name = sizes.keys() <= inspect.signature(build).parameters.keys()
        with seeded(seed, torch.device("cpu")):
            module = build(**sizes) if by_name else build(*sizes.values())
        check_module(module)
        return module

    def _train(self, module: nn.Module, loss: LossLike, x: Any, y: Array, **options: Any) -> Self:
        options |= {name: getattr(self, name) for name in _PASSED_ON}
        if self.model is None and self.init == "fresh":
            options["init"] = "current"  # It has only just been drawn.
        result = fit(module, loss, (x, y), progress=False, **options)
        # An estimator gets pickled and shipped, which its training rows must not be.
        self.result_ = replace(result, call=without_data(result.call))
        self.n_iter_ = result.steps
        return self

    def _scores(self, X: Any) -> Array:
        validation.check_is_fitted(self)
        scores: Tensor = self.result_.scores(
            validation.validate_data(self, X, reset=False, **_ROWS)
        )
        return scores.to(torch.promote_types(scores.dtype, torch.float32)).numpy(force=True)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags


def _is_auto(penalty: Any) -> bool:
    return isinstance(penalty, str) and penalty == "auto"


class ERMRegressor(RegressorMixin, _Estimator):  # type: ignore[misc]
    """Regression with any module and loss. With no arguments, least squares.

    Args:
        model: a module, which is copied, or a function `(in_features, out_features)` that makes
            one. By default `Affine`.
        loss: by default `losses.squared`. With `losses.poisson`, `predict` gives rates.
        penalty: as in `erm.fit`; `"auto"` means none.
        init: `"fresh"` redraws the trainable weights, so that an earlier fit cannot leak into
            cross-validation. Use `"current"` for pretrained ones.
        random_state: the seed, a `RandomState`, or `None` to draw a seed from NumPy.

    The other arguments are those of `erm.fit`. A fitted estimator has `result_` and `model_`.

    >>> ERMRegressor().fit([[0], [1], [2]], [1, 3, 5]).predict([[10]]).round()
    array([21.])
    """

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        x, y = validation.validate_data(self, X, y, multi_output=True, y_numeric=True, **_ROWS)
        self._one_target, seed = y.ndim == 1, self._seed()
        module = self._module(x.shape[1], y[0].size, seed)
        penalty = None if _is_auto(self.penalty) else self.penalty
        loss = losses.squared if self.loss is None else self.loss
        self._predicts_rates = losses.as_loss(loss).target is Target.COUNT
        return self._train(
            module, loss, x, y, weights=_weights(sample_weight, x), penalty=penalty, seed=seed
        )

    def predict(self, X: Any) -> Array:
        values = self._scores(X)
        if self._predicts_rates:
            values = np.exp(values)
        return values if self._one_target else values.reshape(len(values), -1)

    def _per_output(self, values: Tensor) -> Array:
        return super()._per_output(values)[0 if self._one_target else slice(None)]

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags


def _weights(sample_weight: Any, x: Any) -> Array | None:
    if sample_weight is None:
        return None
    weights = np.asarray(sample_weight, dtype=np.float64)
    if weights.shape not in ((), x.shape[:1]):
        raise ValueError(f"sample_weight has shape {weights.shape}, but X has {x.shape[0]:,} rows")
    return np.broadcast_to(weights, x.shape[:1])


def _gives_probabilities(estimator: "ERMClassifier") -> bool:
    return estimator.loss is None or losses.as_loss(estimator.loss).name in _LIKELIHOODS


class ERMClassifier(ClassifierMixin, _Estimator):  # type: ignore[misc]
    """Classification with any module and loss. With no arguments, penalised logistic regression.

    Args:
        model: a module, which is copied, or a function `(in_features, out_features)` that makes
            one. It has one output for each class, or a single one for two. By default `Affine`.
        loss: by default `losses.logistic` for one output and `losses.cross_entropy` for more. A
            margin or regression loss on several outputs sets each class against the rest.
        penalty: as in `erm.fit`. `"auto"` is `L2(1 / n)` for the default model, which equals
            scikit-learn's `C=1`, and none for yours.

    The other arguments are those of `ERMRegressor`. Log-likelihood losses give `predict_proba`.

    >>> ERMClassifier().fit([[0], [1], [4], [5]], ["a", "a", "b", "b"]).predict([[9]]).item()
    'b'
    """

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        x, y = validation.validate_data(self, X, y, **_ROWS)
        multiclass.check_classification_targets(y)
        seed, weights = self._seed(), _weights(sample_weight, x)
        if (
            weights is not None
            and weights.any()
            and not (kept := np.isin(y, y[weights != 0])).all()
        ):
            x, y, weights = x[kept], y[kept], weights[kept]  # A class without weight is absent.
        classes, indices = np.unique(y, return_inverse=True)
        if len(classes) == 1:
            raise ValueError(
                f"y has only one class, {classes.tolist()[0]!r}; a classifier needs two"
            )
        wanted = Target.ANY if self.loss is None else losses.as_loss(self.loss).target
        outputs = 1 if len(classes) == 2 and wanted is not Target.CLASS else len(classes)
        module = self._module(x.shape[1], outputs, seed)
        if self.model is not None:
            outputs = _count_outputs(module, x)
        if outputs != len(classes) and (outputs, len(classes)) != (1, 2):
            raise ValueError(
                f"y has {len(classes)} classes, but the model has {outputs} outputs; pass model= a "
                "function (in_features, out_features) to size it from the data"
            )
        self._has_sigmoid = isinstance(self.loss, nn.BCELoss)
        self._by_sign = (
            self._has_sigmoid or outputs == 1 or wanted not in (Target.CLASS, Target.ANY)
        )
        targets = indices
        if self._by_sign:
            chosen = indices == 1 if outputs == 1 else indices[:, None] == np.arange(outputs)
            targets = np.where(chosen, 1, 0 if self._has_sigmoid else -1)
        penalty = None if _is_auto(self.penalty) else self.penalty
        if _is_auto(self.penalty) and self.model is None:
            total = len(y) if weights is None else weights.sum()
            penalty = penalties.L2(1 / total) if total > 0 else None
        default = losses.logistic if outputs == 1 else losses.cross_entropy
        loss = default if self.loss is None else self.loss
        self._train(module, loss, x, targets, weights=weights, penalty=penalty, seed=seed)
        self.classes_ = classes
        return self

    def _scores(self, X: Any) -> Array:
        scores = super()._scores(X)
        if not self._has_sigmoid:
            return scores
        return torch.from_numpy(scores).logit(float(np.finfo(scores.dtype).eps)).numpy()

    def decision_function(self, X: Any) -> Array:
        """One score for each class or, for two, one that is positive for the second."""
        scores = self._scores(X)
        return scores[:, 1] - scores[:, 0] if scores.shape[1:] == (2,) else scores

    def predict(self, X: Any) -> Array:
        scores = self.decision_function(X)
        return self.classes_[scores.argmax(1) if scores.ndim == 2 else (scores > 0).astype(int)]

    @metaestimators.available_if(_gives_probabilities)  # type: ignore[untyped-decorator]
    def predict_proba(self, X: Any) -> Array:
        scores = torch.from_numpy(self._scores(X)).double()
        if scores.dim() == 1:
            scores = torch.stack([-scores, scores], 1)
        return (nn.functional.logsigmoid(scores) if self._by_sign else scores).softmax(1).numpy()


def _count_outputs(module: nn.Module, x: Array) -> int:
    rows = x[:PROBE_ROWS]
    output = read_inputs(module, rows, resolve_device(None, module))[2]
    return int(np.prod(output_shape(output, rows.shape[0])))
