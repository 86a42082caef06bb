"""Plain functions and `torch.nn` criteria as losses."""

import copy
import functools
import inspect
import math
from collections.abc import Callable, Iterator

import torch
from torch import Tensor, nn

from torch_erm.losses import classes, margins, regression
from torch_erm.losses.base import Loss, Target, batch_shape

LossLike = Callable[[Tensor, Tensor], Tensor]

_CRITERION_OF_FUNCTION: dict[object, type[nn.Module]] = {
    nn.functional.mse_loss: nn.MSELoss,
    nn.functional.l1_loss: nn.L1Loss,
    nn.functional.huber_loss: nn.HuberLoss,
    nn.functional.cross_entropy: nn.CrossEntropyLoss,
    nn.functional.binary_cross_entropy_with_logits: nn.BCEWithLogitsLoss,
    nn.functional.nll_loss: nn.NLLLoss,
}
_BUILDERS: tuple[object, ...] = (regression.huber, regression.pinball, margins.margin)
_TAKE_CLASSES = (nn.CrossEntropyLoss, nn.NLLLoss, nn.MultiMarginLoss)
_LOG_LOSSES = (nn.CrossEntropyLoss, nn.NLLLoss, nn.BCEWithLogitsLoss, nn.BCELoss)
_CONVEX = (nn.CrossEntropyLoss, nn.BCEWithLogitsLoss, nn.SmoothL1Loss, nn.MultiMarginLoss)


class _Function(Loss):
    """A user's function, shown `(n,)` for one output and the module's own shape otherwise."""

    attains_minimum = False
    zero_one_targets = False
    """Whether to turn the signs that code two classes into 0 and 1."""

    def __init__(
        self, function: LossLike, name: str, outputs: tuple[int, ...], targets: tuple[int, ...]
    ) -> None:
        self.function, self.name = function, name
        self.outputs = () if math.prod(outputs) == 1 else outputs
        self.targets = () if math.prod(targets) == 1 else targets

    def check_shapes(self, outputs: tuple[int, ...], targets: tuple[int, ...]) -> None:
        # Several outputs may describe one target (a mean and a variance), but not the reverse.
        if math.prod(outputs) == 1:
            super().check_shapes(outputs, targets)

    @property
    def _title(self) -> str:
        return "the loss" if self.name == "loss" else f"loss {self.name}"

    def _call(self, prediction: Tensor, target: Tensor) -> Tensor:
        """A module runs on casts of its tensors, which stay linked to the user's own."""
        if not isinstance(self.function, nn.Module):
            return self.function(prediction, target)
        casts = {
            name: own.to(prediction if own.is_floating_point() else prediction.device)
            for name, own in (*self.function.named_parameters(), *self.function.named_buffers())
        }
        if not casts:
            return self.function(prediction, target)
        return torch.func.functional_call(self.function, casts, (prediction, target))

    def values(self, u: Tensor, y: Tensor) -> Tensor:
        prediction = u.mT.reshape(-1, *self.outputs)
        target = y.expand(*u.shape[:-2], -1, -1).mT.reshape(-1, *self.targets)
        if self.zero_one_targets:
            target = (target + 1) / 2
        try:
            each = self._call(prediction, target)
        except RuntimeError:
            if prediction.dtype != torch.float64:
                raise
            # The function may hold float32 tensors of its own, as class weights often are.
            narrow = target.float() if target.is_floating_point() else target
            each = self._call(prediction.float(), narrow)
        if not isinstance(each, Tensor) or each.shape[:1] != prediction.shape[:1]:
            found = f"shape {tuple(each.shape)}" if isinstance(each, Tensor) else repr(each)
            raise ValueError(
                f"{self._title} must return one value per example, but returned {found} for "
                f"{len(prediction)} rows; leave out any mean() or sum() over rows"
            )
        if each.numel() > max(prediction.numel(), target.numel()):
            raise ValueError(
                f"{self._title} broadcast predictions {tuple(prediction.shape)} and targets "
                f"{tuple(target.shape)} to {tuple(each.shape)}; return one value per example"
            )
        return each.reshape(*u.shape[:-2], u.shape[-1], -1).sum(-1).to(u.dtype)


def _built_in_twin(criterion: object, soft_targets: bool) -> Loss | None:
    """The built-in loss with the same values, whose declared structure picks better solvers."""
    if type(criterion) is nn.MSELoss:
        return regression.squared
    if type(criterion) is nn.L1Loss:
        return regression.absolute
    if type(criterion) is nn.HuberLoss:
        return regression.huber(criterion.delta)
    if type(criterion) is nn.SoftMarginLoss:
        return margins.logistic
    if type(criterion) is nn.PoissonNLLLoss and criterion.log_input and not criterion.full:
        return regression.poisson
    if soft_targets or getattr(criterion, "weight", None) is not None:
        return None
    if type(criterion) is nn.BCEWithLogitsLoss and criterion.pos_weight is None:
        return margins.logistic
    if type(criterion) is nn.CrossEntropyLoss and not criterion.label_smoothing:
        return classes.cross_entropy if criterion.ignore_index < 0 else None
    return None


def tensors_with_graph(value: object) -> Iterator[Tensor]:
    """The tensors that autograd follows in `value` and its collections, but not in its modules."""
    if isinstance(value, Tensor) and value.requires_grad:
        yield value
    elif isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from tensors_with_graph(item)


def _unreduced(function: LossLike) -> LossLike:
    if isinstance(function, nn.Module):
        shared = tensors_with_graph([vars(part) for part in function.modules()])
        function = copy.deepcopy(function, {id(tensor): tensor for tensor in shared})
        if hasattr(function, "reduction"):
            function.reduction = "none"  # type: ignore[assignment]
    elif (
        isinstance(function, functools.partial) or inspect.isfunction(function)
    ) and "reduction" in inspect.signature(function).parameters:
        function = functools.partial(function, reduction="none")
    return function


def as_loss(
    loss: LossLike,
    outputs: tuple[int, ...] = (),
    targets: tuple[int, ...] = (),
    *,
    soft_targets: bool = False,
    zero_one_targets: bool = False,
    argument: str = "loss",
) -> Loss:
    """`loss` as a `Loss`, for one example's output and target shapes.

    `soft_targets` says that the targets are probabilities rather than labels. `zero_one_targets`
    shows a plain function the labels 0 and 1 where the targets are signs.
    """
    if isinstance(loss, Loss):
        return loss
    if any(loss is builder for builder in _BUILDERS) or inspect.isclass(loss):
        raise TypeError(f"{argument}: {loss.__name__} builds a loss; pass {loss.__name__}(...)")
    if not callable(loss):
        raise TypeError(
            f"{argument} must be a function (prediction, target) -> one value per example, "
            f"such as losses.squared, not {loss!r}"
        )
    if inspect.isfunction(loss) and loss in _CRITERION_OF_FUNCTION:
        loss = _CRITERION_OF_FUNCTION[loss]()
    per_position = isinstance(loss, _TAKE_CLASSES) and math.prod(targets) > 1 and not soft_targets
    if not per_position and (twin := _built_in_twin(loss, soft_targets)):
        return twin
    name = getattr(loss, "__name__", type(loss).__name__)
    adapted = _Function(_unreduced(loss), name if name.isidentifier() else "loss", outputs, targets)
    if per_position and outputs[1:] != targets:
        raise ValueError(
            f"{name} needs one label per row, or scores (n, classes, ...) for labels (n, ...), but "
            f"they have shapes {batch_shape(outputs)} and {batch_shape(targets)}"
        )
    adapted.zero_one_targets = zero_one_targets
    adapted.convex = type(loss) in _CONVEX
    if isinstance(loss, _TAKE_CLASSES) and not soft_targets:
        adapted.target = Target.CLASS
    if isinstance(loss, nn.BCEWithLogitsLoss) and not soft_targets:
        adapted.target, adapted.zero_one_targets = Target.SIGN, True
    if isinstance(loss, _LOG_LOSSES) and not soft_targets:
        # NLLLoss is straight: its curvature lies in the module's own log-softmax.
        adapted.smooth, adapted.range = not isinstance(loss, nn.NLLLoss), (0.0, math.inf)
    return adapted
