"""A user's targets in the form that the loss and the metrics take."""

import math
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy, nll_loss

from torch_erm.data.labels import Coding, as_labels
from torch_erm.data.tables import Columns, as_array, as_numbers, column_names, in_column_order
from torch_erm.losses import Loss, LossLike, Target, as_loss
from torch_erm.training.inputs import output_shape
from torch_erm.training.outputs import OutputTree, TargetTree, on_columns
from torch_erm.training.rows import all_rows, first_of


@dataclass(frozen=True)
class TargetForm:
    loss: Loss
    coding: Coding | None
    outputs: tuple[int, ...]
    row_shape: tuple[int, ...]
    columns: Columns
    floating: bool
    """Whether the targets were floats, whose dtype counts towards a linear model's."""
    binary_criterion: bool
    """Whether the loss is one of torch's that take 0 and 1, as metrics beside it will expect."""

    output_tree: OutputTree | None = None
    target_tree: TargetTree | None = None

    @classmethod
    def for_output(
        cls, loss: LossLike, y: Any, output: Any, rows: int, classes: Any, *, whole: bool = True
    ) -> "TargetForm":
        """`learn`, for a module that gave `output` on `rows` rows. Both may be tuples or dicts."""
        outputs, targets = OutputTree.of(output), TargetTree.of(first_of(y))
        if targets is not None:
            y = targets.join("y", first_of(y))
        joined, shape = on_columns(loss, outputs, targets), output_shape(output, rows)
        form = cls.learn(joined, all_rows("y", y), shape, classes, whole=whole)
        return (
            replace(form, output_tree=outputs, target_tree=targets) if outputs or targets else form
        )

    @classmethod
    def learn(
        cls, loss: LossLike, y: Any, outputs: tuple[int, ...], classes: Any, *, whole: bool = True
    ) -> "TargetForm":
        """Resolve the loss for these training targets, and fix the coding of their labels."""
        values = y if isinstance(y, Tensor) else as_array("y", y)
        row_shape, count = tuple(values.shape[1:]), math.prod(outputs)
        soft = not isinstance(loss, Loss) and (
            _are_probabilities(values, count) or _has_ignored(values, loss)
        )
        resolved = as_loss(loss, outputs, row_shape, soft_targets=soft)
        resolved.check_shapes(outputs, row_shape)
        kind = resolved.target
        if kind is Target.LABEL or (
            kind is Target.ANY and (classes is not None or _is_text(values))
        ):
            kind = Target.SIGN if count == math.prod(row_shape) else Target.CLASS
        coding = None
        if kind in (Target.SIGN, Target.CLASS):
            scores = None if kind is Target.SIGN else outputs[0] if len(outputs) > 1 else count
            coding = Coding.learn(as_labels("y", values), scores, classes, whole=whole)
        elif classes is not None:
            raise ValueError(f"classes= needs a classification loss, not {resolved.name}")
        floating = coding is None and _is_floating(values)
        binary = isinstance(loss, nn.BCEWithLogitsLoss) or loss is binary_cross_entropy_with_logits
        return cls(
            resolved, coding, outputs, row_shape, column_names(y), floating, binary and not soft
        )

    def read(self, name: str, y: Any) -> Tensor:
        """`(n, ...)` targets: float for a score or value, int64 for a class index."""
        if self.target_tree is not None:
            y = self.target_tree.join(name, y)
        if math.prod(self.row_shape) > 1:
            y = in_column_order(name, y, self.columns)
        if self.coding is None:
            target = as_numbers(name, y)
        else:
            target = self.coding.encode(name, as_labels(name, y))
        if math.prod(target.shape[1:]) != math.prod(self.row_shape):
            raise ValueError(
                f"{name} has rows of shape {tuple(target.shape[1:])}, but the training targets "
                f"had {self.row_shape}"
            )
        if self.coding is None:
            self.loss.check_targets(target, math.prod(self.outputs), name)
        if target.is_floating_point():
            return target
        one_per_output = math.prod(self.outputs) == math.prod(self.row_shape)
        return target.double() if one_per_output else target.long()

    def metric(self, metric: LossLike, samples: dict[str, Tensor]) -> Loss:
        """`metric` as a loss that is valid on these encoded targets."""
        resolved = as_loss(
            on_columns(metric, self.output_tree, self.target_tree),
            self.outputs,
            self.row_shape,
            zero_one_targets=self.binary_criterion,
            argument="each metric",
        )
        resolved.check_shapes(self.outputs, self.row_shape)
        for name, target in samples.items():
            resolved.check_targets(target, math.prod(self.outputs), name)
        return resolved


def _is_text(values: Any) -> bool:
    return not isinstance(values, Tensor) and len(values) > 0 and isinstance(values.flat[0], str)


def _is_floating(values: Any) -> bool:
    return values.is_floating_point() if isinstance(values, Tensor) else values.dtype.kind in "fO"


def _has_ignored(values: Any, loss: LossLike) -> bool:
    """Labels with a criterion's `ignore_index` among them are passed on as they are, uncoded."""
    ignored = getattr(loss, "ignore_index", -100 if loss in (cross_entropy, nll_loss) else None)
    return ignored is not None and ignored < 0 and bool((values == ignored).any())


def _are_probabilities(values: Any, outputs: int) -> bool:
    """Whether these are soft or one-hot targets, which torch's criteria also accept."""
    if not _is_floating(values) or getattr(values.dtype, "kind", "") == "O":
        return False
    return math.prod(values.shape[1:]) == outputs > 1 or bool(((values > 0) & (values < 1)).any())
