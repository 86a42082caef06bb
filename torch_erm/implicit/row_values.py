"""What `influence` and `leave_one_out` return."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor


@dataclass(frozen=True, repr=False)
class Agreement:
    """How well approximate values agreed with refits, on some rows."""

    rows: Tensor
    approximate: Tensor
    exact: Tensor

    @property
    def correlation(self) -> float:
        """Pearson's. It is NaN for one row, or for values that do not vary."""
        a, b = (values - values.mean() for values in (self.approximate, self.exact))
        return float(a @ b / (a.norm() * b.norm()))

    @property
    def max_error(self) -> float:
        return float((self.approximate - self.exact).abs().max())

    @property
    def relative_error(self) -> float:
        """The norm of the errors, over that of the exact values."""
        return float((self.approximate - self.exact).norm() / self.exact.norm().clamp(min=1e-300))

    def __repr__(self) -> str:
        return (
            f"against {len(self.rows)} refits: correlation {self.correlation:.4f}, "
            f"relative error {self.relative_error:.2g}, largest error {self.max_error:.2g}"
        )


class RowValues(Tensor):
    """A float64 tensor, with the training rows on its first axis, that says how it was found.

    Any operation on it gives a plain tensor.
    """

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    method: str
    kind: str
    """`"exact"` or `"approximate"`."""
    damping: float
    """What was added to the diagonal of the curvature."""
    refitted: Tensor
    """The rows whose values come from exact refits."""
    unreliable: Tensor
    """The rows whose approximation is in doubt, and that were not refitted."""
    check: Agreement | None

    @classmethod
    def of(cls, values: Tensor, method: str, damping: float, **more: Any) -> "RowValues":
        own, none = values.detach().as_subclass(cls), values.new_zeros(0, dtype=torch.long)
        defaults = {"kind": "approximate", "refitted": none, "unreliable": none, "check": None}
        vars(own).update(defaults | more, method=method, damping=damping)
        return own

    def __deepcopy__(self, memo: Any) -> "RowValues":
        return self.of(self.clone(), **vars(self))

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        notes = [f"{self.kind}: {self.method}"]
        notes += [f"{len(self.refitted):,} rows refitted"] * bool(len(self.refitted))
        notes += [f"{len(self.unreliable):,} rows unreliable"] * bool(len(self.unreliable))
        notes += [repr(self.check)] * (self.check is not None)
        return f"{self.detach()!r}\n{'; '.join(notes)}"
