"""What the report says, section by section. The figures all come from the library."""

import warnings
from argparse import Namespace
from dataclasses import dataclass
from typing import Any

import numpy as np

import torch_erm as erm
from torch_erm.capacity import certify
from torch_erm.capacity.certificate import rounded_up
from torch_erm.cli import models
from torch_erm.cli.examples import Examples, Part
from torch_erm.cli.report import charts
from torch_erm.cli.report.markup import Markup, aside, document, grid, table, tag
from torch_erm.cli.report.verdict import verdict
from torch_erm.cli.summary import by_remark, row_counts
from torch_erm.cli.terminal import figure, in_options
from torch_erm.implicit import influence
from torch_erm.studies import learning_curve
from torch_erm.training.verdict import ADVICE

_MOST_POINTS = 2000
_MOST_CLASSES = 30
_MOST_INFLUENTIAL = 10
_MOST_CURVE_ROWS = {"affine": 50_000, "poly": 10_000, "relu": 2000, "own": 2000}
_CURVE_SIZES = 6
_CURVE_RESTARTS = 2


def page(result: erm.Result, examples: Examples, arguments: Namespace) -> str:
    assert examples.test is not None
    report = _Report(result, examples, examples.test, arguments)
    classifies = examples.recipe.target.labels is not None
    sections = {
        "Verdict": report.verdict,
        "Gap": report.gap,
        "Risk curves": report.risk_curves,
        "Learning curve": report.learning_curve,
        **(
            {"Confusion matrix": report.confusion}
            if classifies
            else {"Residuals": report.residuals}
        ),
        "Bounds": report.bounds,
        "Most influential rows": report.influence,
        "Columns": report.columns,
    }
    title = f"{examples.recipe.target.name} in {arguments.table.name}"
    body = [tag("h1", title), aside(report.settings())]
    for heading, build in sections.items():
        try:
            with warnings.catch_warnings():
                # The page says which of its own fits did not converge.
                warnings.simplefilter("ignore", erm.ConvergenceWarning)
                content = build()
        except (ValueError, RuntimeError, MemoryError) as error:
            content = [aside(f"Not available: {in_options(str(error))}")]
        body.append(tag("section", tag("h2", heading), *content))
    return document(title, *body)


@dataclass
class _Report:
    result: erm.Result
    examples: Examples
    test: Part
    arguments: Namespace

    def settings(self) -> str:
        penalty = self.result.call.penalty
        parts = [
            self.arguments.model.text,
            f"{self.examples.recipe.target.loss} loss",
            "no penalty" if penalty is None else f"penalty {penalty!r}",
            row_counts(self.examples),
            f"seed {self.arguments.seed}",
            f"status {self.result.status}",
        ]
        return " · ".join(parts)

    def verdict(self) -> list[Markup]:
        said = [tag("p", verdict(self.result, self.examples, self.arguments.seed), kind="verdict")]
        if advice := ADVICE.get(self.result.status):
            said.append(tag("p", f"{self.result.status}: {in_options(advice)}", kind="warning"))
        return said

    def gap(self) -> list[Markup]:
        result, gap = self.result, self.result.gap_interval
        assert gap is not None
        interval = f"{figure(gap.low, 4)} to {figure(gap.high, 4)}"
        rows = []
        for name, train in result.train_metrics.items():
            test, own = result.test_metrics[name], name == result.loss
            risks = (figure(value, 4) for value in (train, test, test - train))
            rows.append([f"{name} risk" if own else "error rate", *risks, interval * own])
        kind = "approximate 95% interval" if gap.kind == "approximate" else "95% interval"
        return [
            aside("The gap is the risk on unseen rows less the risk on the training rows."),
            table(["", "train", "test", "gap", f"{kind} of the gap"], rows),
            charts.gap(result),
        ]

    def risk_curves(self) -> list[Markup]:
        text = f"Both risks as the solver ({self.result.solver}) ran. Test rows never steer it."
        return [aside(text), charts.risk_curves(self.result)]

    def learning_curve(self) -> list[Markup]:
        recipe, spec, seed = self.examples.recipe, self.arguments.model, self.arguments.seed
        most = _MOST_CURVE_ROWS[spec.family]
        rows, test = self.examples.train.at_most(most, seed), self.test.at_most(most, seed)
        count, repeats = len(rows.y), 5 if spec.family in ("affine", "poly") else 3
        least = min(max(count // 20, 2 * len(recipe.inputs), 10), -(-count // 2))
        sizes = np.unique(np.geomspace(least, count, _CURVE_SIZES).round().astype(int)).tolist()
        keywords = models.fit_keywords(self.arguments, recipe)
        if spec.family == "relu":
            keywords["restarts"] = keywords["restarts"] or _CURVE_RESTARTS
        curve = learning_curve(
            models.build_model(spec, recipe, seed),
            models.build_loss(recipe),
            rows.pair,
            sizes,
            repeats,
            test=test.pair,
            weights=rows.weights,
            test_weights=test.weights,
            stratify=models.stratify(recipe, rows.y, 1, least),
            **keywords,
        )
        text = (
            f"{repeats} fresh fits at each size, measured on the test rows. If the test risk still "
            "falls at the right, more rows would help."
        )
        if curve.unconverged:
            text += f" {curve.unconverged} of the {curve.converged.numel()} fits did not converge."
            if erm.Status.NO_MINIMISER in curve.status_counts:
                text += " Where the rows are separable, no minimum exists without a penalty."
        return [aside(text), charts.learning_curve(curve)]

    def residuals(self) -> list[Markup]:
        rows = self.test.at_most(_MOST_POINTS, self.arguments.seed)
        text = f"{len(rows.y):,} test rows. A pattern here is something that the model misses."
        return [aside(text), charts.residuals(self._predicted(rows.x), rows.y)]

    def confusion(self) -> list[Markup]:
        labels = [str(label) for label in self.examples.recipe.target.labels or ()]
        counts = np.zeros((len(labels), len(labels)), dtype=int)
        np.add.at(counts, (self.test.y, self._predicted(self.test.x)), 1)
        shown = np.sort(np.argsort(-counts.sum(1), kind="stable")[:_MOST_CLASSES])
        rows = [tag("tr", tag("th"), *(tag("th", labels[j]) for j in shown))]
        for i in shown:
            shades = 0.55 * counts[i] / max(counts[i].sum(), 1)
            colours = ("31 119 180" if i == j else "255 127 14" for j in shown)
            cells = (
                tag("td", f"{counts[i, j]:,}", style=f"background: rgb({colour} / {shades[j]:.2f})")
                for j, colour in zip(shown, colours, strict=True)
            )
            rows.append(tag("tr", tag("th", labels[i]), *cells))
        text = "Counts of test rows, with the true class at the left and the predicted one on top."
        if len(shown) < len(labels):
            text += f" These are the {len(shown)} commonest of {len(labels)} classes."
        return [aside(text), grid(rows, "counts")]

    def bounds(self) -> list[Markup]:
        if self.result.classes is None:
            reason = f"they all need a bounded loss, and the {self.result.loss} loss is unbounded"
            return [tag("p", f"No bound applies: {reason}.")]
        certificate = certify(self.result)
        said = [tag("p", certificate.summary.replace("zero_one risk", "error rate"))]
        rows = [
            [row.name, rounded_up(row.joint) + " (vacuous)" * row.vacuous, row.note]
            for row in certificate
            if row.applies
        ]
        if rows:
            caveat = (
                "These hold together. They assume independent rows, and a model and options that "
                "were not chosen by looking at the test risk."
            )
            said += [table(["bound", "error rate at most", "basis"], rows), aside(caveat)]
        others = (aside(f"{row.name}: {row.note}.") for row in certificate if not row.applies)
        return [*said, tag("details", tag("summary", "Why other bounds do not apply"), *others)]

    def influence(self) -> list[Markup]:
        found = influence(self.result)
        changes = found.numpy(force=True)
        train, labels = self.examples.train, self.examples.recipe.target.labels
        top = np.argsort(-np.abs(changes), kind="stable")[:_MOST_INFLUENTIAL]

        def shown(value: Any) -> str:
            return figure(value) if labels is None else str(labels[value])

        rows = [
            [str(train.rows[i]), shown(train.y[i]), shown(predicted), f"{changes[i]:+.3g}"]
            for i, predicted in zip(top, self._predicted(train.x[top]), strict=True)
        ]
        text = (
            "The training rows whose removal is predicted to change the test risk most. A row with "
            "a negative change harms the fit, and may hold a mistake."
        )
        if found.damping or len(found.unreliable):
            text += " For this fit the prediction is rough."
        heading = ["row in the file", self.examples.recipe.target.name, "prediction", "change"]
        return [aside(text), table(heading, rows)]

    def columns(self) -> list[Markup]:
        examples = self.examples
        rows = [("target", examples.recipe.target.name, examples.target_remark)]
        for role, columns in [("used", examples.used), ("left out", examples.left_out)]:
            rows += [(role, names, remark) for names, remark in by_remark(columns, 100)]
        notes = (aside(f"Note: {note}.") for note in examples.notes)
        return [table(["role", "columns", "how, or why"], rows), *notes]

    def _predicted(self, x: Any) -> Any:
        return models.predicted(self.result, self.examples.recipe, x)
