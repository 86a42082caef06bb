"""`torch-erm fit`."""

from argparse import Namespace
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch_erm as erm
from torch_erm.cli.examples import Examples, load_examples
from torch_erm.cli.files import MODEL_FILE, check_outputs, run_folder, write_text
from torch_erm.cli.summary import table_json, table_lines
from torch_erm.cli.terminal import aligned, as_json, counted, figure, printable
from torch_erm.extras import require

if TYPE_CHECKING:
    from torch_erm.training.result import Result

_MOST_COEFFICIENTS = 30


def run(arguments: Namespace) -> list[str]:
    check_outputs([arguments.save, arguments.report], [arguments.table, arguments.test])
    if arguments.report is not None:
        require("matplotlib", "plots")
    examples = load_examples(arguments)
    if arguments.report is not None and examples.test is None:
        raise ValueError("--report needs test rows, and none are held out")

    from torch_erm.cli import models, saved

    recipe, spec, train, test = examples.recipe, arguments.model, examples.train, examples.test
    result = erm.fit(
        models.build_model(spec, recipe, arguments.seed),
        models.build_loss(recipe),
        train.pair,
        test=test and test.pair,
        weights=train.weights,
        test_weights=test and test.weights,
        log_dir=run_folder(arguments, recipe.target.name, spec.text),
        **models.fit_keywords(arguments, recipe),
    )
    model_file = arguments.save or (result.log_dir and result.log_dir / MODEL_FILE)
    if model_file is not None:
        saved.save(model_file, result, spec, recipe)
    if arguments.report is not None:
        from torch_erm.cli.report import page

        write_text(arguments.report, [page(result, examples, arguments)])
    files = {"log_dir": result.log_dir, "model_file": model_file, "report": arguments.report}
    weights = models.coefficients(spec, recipe, result.model)
    if arguments.json:
        return as_json(
            _figures(result, examples)
            | {"model": spec.text, "coefficients": weights}
            | table_json(examples)
            | {name: path and str(path) for name, path in files.items()}
        )
    heading = f"{printable(spec.text)}, {recipe.target.loss} loss\n"
    return [*table_lines(examples), heading, *_lines(result, files), *_coefficient_lines(weights)]


def _figures(result: "Result", examples: Examples) -> dict[str, Any]:
    return {
        "train_risk": result.train_risk,
        "test_risk": result.test_risk,
        "gap": result.gap,
        "status": result.status.name,
        "gap_interval": result.gap_interval and asdict(result.gap_interval),
        "converged": result.converged,
        "objective": result.objective,
        "train_metrics": result.train_metrics,
        "test_metrics": result.test_metrics,
        "train_rows": len(examples.train.y),
        "test_rows": 0 if examples.test is None else len(examples.test.y),
    }


def _lines(result: "Result", files: dict[str, Path | None]) -> list[str]:
    steps = f"{result.solver}, {counted(result.steps, 'step')}"
    rows = [("status", f"{result.status} ({steps})"), ("train risk", figure(result.train_risk))]
    if (gap := result.gap_interval) is not None:
        kind = "approximate 95% interval" if gap.kind == "approximate" else "95% interval"
        interval = f"{kind} {figure(gap.low, 4)} to {figure(gap.high, 4)}"
        rows += [
            ("test risk", figure(result.test_risk)),
            ("gap", f"{figure(gap.value)} ({interval})"),
        ]
    if "zero_one" in result.train_metrics:
        metrics = {"train": result.train_metrics, "test": result.test_metrics}
        rates = (f"{part} {own['zero_one']:.2%}" for part, own in metrics.items() if own)
        rows.append(("error rate", ", ".join(rates)))
    if result.penalty:
        rows.append(("objective", f"{figure(result.objective)} (penalty {figure(result.penalty)})"))
    labels = ("logs", "model", "report")
    rows += [(label, str(path)) for label, path in zip(labels, files.values(), strict=True) if path]
    return aligned(rows)


def _coefficient_lines(weights: dict[str, Any] | None) -> list[str]:
    """Only as many as can be taken in at a glance; `--json` has them all."""
    if not weights or len(weights) > _MOST_COEFFICIENTS or list in map(type, weights.values()):
        return []
    return ["\ncoefficients\n", *aligned((name, f"{w: .6g}") for name, w in weights.items())]
