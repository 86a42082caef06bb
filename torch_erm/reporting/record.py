"""One point on a fit's curves."""

from typing import NamedTuple


class Record(NamedTuple):
    step: int
    objective: float
    residual: float
    train: dict[str, float]
    """The mean of the loss and of each metric, by name."""
    test: dict[str, float] | None
    validation: float | None = None
    """The risk on the validation rows."""

    def row(self, loss: str) -> dict[str, float]:
        """Flat columns, in which the risk under `loss` has the plain names."""
        row = {"step": self.step, "objective": self.objective, "residual": self.residual}
        for name, train in self.train.items():
            label = "risk" if name == loss else name
            row[f"train_{label}"] = train
            if self.test is not None:
                row[f"test_{label}"] = self.test[name]
        if self.test is not None:
            row["gap"] = self.test[loss] - self.train[loss]
        if self.validation is not None:
            row["validation_risk"] = self.validation
        return row
