"""How a table's columns become a model's inputs. The recipe is saved with the model."""

from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from torch_erm.cli.categories import UNKNOWN, coded
from torch_erm.cli.cores import on_all_cores
from torch_erm.cli.names import quoted
from torch_erm.cli.tables import Kind, Table, Words
from torch_erm.cli.target import Target
from torch_erm.cli.terminal import counted

EMPTY = -1.234375 * 2.0**-100
"""Stands for an empty cell until a fit imputes it. Fits refuse NaN; float32 holds this exactly."""

_VERSION = 1


@dataclass(frozen=True)
class Feature:
    name: str
    kind: Kind
    categories: list[str]
    mean: float
    """Of a number column's training rows."""

    @property
    def inputs(self) -> list[str]:
        """Two categories need one indicator, and more need one each."""
        shown = self.categories[len(self.categories) == 2 :]
        return [f"{self.name}={category}" for category in shown] or [self.name]


@dataclass(frozen=True)
class Recipe:
    target: Target
    features: list[Feature]
    """The numbers come first."""
    encodes: bool
    """Whether the model begins with an `Encode` layer. Without text or empty cells it need not."""
    scales: bool
    """Whether a penalty needs the inputs in like units."""
    date_format: str | None

    @property
    def inputs(self) -> list[str]:
        return [name for feature in self.features for name in feature.inputs]

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(feature.name for feature in self.features)

    @property
    def text_names(self) -> tuple[str, ...]:
        parts: list[Feature | Target] = [*self.features, self.target]
        return tuple(part.name for part in parts if part.kind == "text")

    def matrix(self, table: Table, rows: NDArray[np.intp]) -> NDArray[np.float64]:
        """One column per feature: a number, or a category's index."""
        x = np.empty((len(self.features), len(rows)))

        def fill(feature: Feature, out: NDArray[np.float64]) -> int:
            column = table.column(feature.name, feature.kind)
            if isinstance(column, Words):
                out[:] = coded(column, feature.categories, self.target.match_case)[rows]
                return int((out == UNKNOWN).sum())
            column.values().take(rows, out=out, mode="clip")  # The default mode copies twice.
            out[np.isnan(out)] = EMPTY if self.encodes else feature.mean
            return 0

        unseen = on_all_cores(fill, self.features, x)
        table.notes += [
            f"{quoted(name)} has a category that no training row has in {counted(count, 'row')}, "
            "where it counts as empty"
            for name, count in zip(self.names, unseen, strict=True)
            if count
        ]
        return x.T

    def to_json(self) -> dict[str, Any]:
        return {"version": _VERSION} | asdict(self)

    @classmethod
    def from_json(cls, saved: Any) -> "Recipe":
        if saved["version"] != _VERSION:
            raise ValueError("its recipe is from a newer release; upgrade torch_erm")
        features = [Feature(**feature) for feature in saved["features"]]
        target = Target(**saved["target"])
        return cls(target, features, saved["encodes"], saved["scales"], saved["date_format"])
