"""`torch-erm compare`."""

from argparse import Namespace
from dataclasses import asdict

from torch_erm.cli.examples import load_examples
from torch_erm.cli.files import run_folder
from torch_erm.cli.specs import ModelSpec
from torch_erm.cli.summary import study_json, study_lines
from torch_erm.cli.terminal import as_json

_DEFAULT_MODELS = ("affine", "poly:2", "relu:4")


def run(arguments: Namespace) -> list[str]:
    examples = load_examples(arguments)

    from torch_erm.cli import models
    from torch_erm.studies import compare

    recipe, rows = examples.recipe, examples.train
    specs = arguments.models or map(ModelSpec.parse, _DEFAULT_MODELS)
    folds = arguments.folds or min(10, len(rows.y))
    study = compare(
        {spec.text: models.build_model(spec, recipe, arguments.seed) for spec in specs},
        models.build_loss(recipe),
        rows.pair,
        folds,
        stratify=models.stratify(recipe, rows.y, folds),
        weights=rows.weights,
        log_dir=run_folder(arguments, recipe.target.name, "compare"),
        **models.fit_keywords(arguments, recipe),
    )
    if not arguments.json:
        return study_lines(study, examples)
    return as_json(
        {
            "models": study.names,
            "best": study.best,
            "train_risk": study.train_risk.mean(1).tolist(),
            "test_risk": [estimate.value for estimate in study.estimates.values()],
            "gap": study.gap.mean(1).tolist(),
            "above_best": [asdict(estimate) for estimate in study.differences.values()],
            "folds": folds,
        }
        | study_json(study, examples)
    )
