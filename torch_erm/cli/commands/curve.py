"""`torch-erm curve`."""

from argparse import Namespace
from dataclasses import asdict

from torch_erm.cli.examples import load_examples
from torch_erm.cli.files import run_folder
from torch_erm.cli.summary import study_json, study_lines
from torch_erm.cli.terminal import as_json


def run(arguments: Namespace) -> list[str]:
    if not arguments.test_size:
        raise ValueError("curve needs test rows; --test-size must be above 0")
    examples = load_examples(arguments)

    from torch_erm.cli import models
    from torch_erm.studies import learning_curve

    recipe, rows, spec = examples.recipe, examples.train, arguments.model
    sizes = arguments.sizes and [size for listed in arguments.sizes for size in listed]
    study = learning_curve(
        models.build_model(spec, recipe, arguments.seed),
        models.build_loss(recipe),
        rows.pair,
        sizes,
        arguments.repeats,
        arguments.test_size,
        stratify=models.stratify(recipe, rows.y, 2, min(sizes or [min(20, len(rows.y) // 3)])),
        weights=rows.weights,
        log_dir=run_folder(arguments, recipe.target.name, spec.text, "curve"),
        **models.fit_keywords(arguments, recipe),
    )
    study.title = f"Learning curve of {spec.text}"
    if not arguments.json:
        return study_lines(study, examples)
    return as_json(
        {
            "model": spec.text,
            "sizes": study.sizes,
            "train_risk": study.train_risk.mean(1).tolist(),
            "test_risk": study.test_risk.mean(1).tolist(),
            "gap": study.gap.mean(1).tolist(),
            "test_interval": [asdict(estimate) for estimate in study.estimates],
            "repeats": arguments.repeats,
        }
        | study_json(study, examples)
    )
