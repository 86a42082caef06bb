"""The user's labels, and the signs or indices that losses take."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from torch_erm.data.tables import as_array, place


def as_labels(name: str, values: Any) -> NDArray[Any]:
    """An array of numbers, booleans or strings, none of them missing."""
    labels = as_array(name, values)
    if len(labels) == 0:
        raise ValueError(f"{name} has no rows")
    if labels.dtype.kind == "O":
        text = any(isinstance(label, str) for label in labels.flat)
        wanted = str if text else (int, float, np.number, np.bool_)
        for index, label in np.ndenumerate(labels):
            if not isinstance(label, wanted):
                raise ValueError(f"{name} has a missing or odd label, {label!r}, in {place(index)}")
        labels = np.array(labels.tolist())
    if labels.dtype.kind == "f" and not np.isfinite(labels).all():
        index = tuple(np.argwhere(~np.isfinite(labels))[0].tolist())
        what = "NaN" if np.isnan(labels[index]) else "an infinite value"
        raise ValueError(f"{name} has {what} in {place(index)}")
    return labels


def _listed(classes: NDArray[Any]) -> str:
    return ", ".join(map(repr, classes[:6].tolist())) + (", ..." if len(classes) > 6 else "")


@dataclass(frozen=True)
class Coding:
    """`classes[i]` is output i or, if `signed`, the classes are -1 and +1 in this order."""

    classes: NDArray[Any]
    signed: bool

    @classmethod
    def learn(
        cls, labels: NDArray[Any], outputs: int | None, classes: Any = None, *, whole: bool = True
    ) -> "Coding":
        """The coding for `outputs` scores, one per class, or for signs if that is `None`.

        `whole=False` allows a batch that holds one class only, if its coding is a usual one.
        """
        wanted = outputs or 2
        if classes is not None:
            found, source = as_labels("classes", classes), "classes"
            if found.ndim != 1 or len(np.unique(found)) != len(found):
                raise ValueError("classes must list each label once")
        else:
            found, source = np.unique(labels), "y"
            if whole and len(found) == 1:
                raise ValueError(f"y has only one class, {_listed(found)}; a classifier needs two")
            usual = [np.arange(wanted)] + ([] if outputs else [np.array([-1, 1])])
            for candidate in usual if len(found) < wanted and found.dtype.kind in "biuf" else []:
                if np.isin(found, candidate).all():
                    return cls(candidate.astype(found.dtype), outputs is None)
        if len(found) != wanted:
            remedy = (
                f"the model has {outputs} outputs; give it one per class, or list them in classes="
                if outputs
                else "this loss separates two; for more, use losses.cross_entropy with one output "
                "per class"
            )
            raise ValueError(
                f"{source} has {len(found):,} classes ({_listed(found)}), but {remedy}"
            )
        return cls(found, outputs is None)

    def encode(self, name: str, labels: NDArray[Any]) -> Tensor:
        order = self.classes.argsort()
        if (labels.dtype.kind in "US") == (self.classes.dtype.kind in "US"):
            index = order[np.searchsorted(self.classes[order], labels).clip(max=len(order) - 1)]
            unseen = self.classes[index] != labels
        else:
            unseen = np.ones(labels.shape, dtype=bool)
        if unseen.any():
            where = tuple(np.argwhere(unseen)[0].tolist())
            raise ValueError(
                f"{name} has the label {labels[where].item()!r} in {place(where)}, unseen in "
                f"training; the classes are {_listed(self.classes)}"
            )
        return torch.from_numpy(2 * index - 1 if self.signed else index)

    def decode(self, scores: Tensor) -> Tensor | NDArray[Any]:
        """Labels from scores: a tensor, or an array where the labels are strings."""
        index = (scores > 0).long() if self.signed else scores.argmax(-1)
        if self.classes.dtype.kind in "US":
            return self.classes[index.numpy(force=True)]
        return torch.tensor(self.classes.tolist(), dtype=self._dtype(), device=index.device)[index]

    def _dtype(self) -> torch.dtype:
        return torch.from_numpy(np.empty(0, self.classes.dtype)).dtype
