"""Whether a model underfits or overfits, judged beside a constant and a more flexible model."""

import dataclasses
from typing import Any

import torch

import torch_erm as erm
from torch_erm.cli import models
from torch_erm.cli.examples import Examples, Part
from torch_erm.cli.specs import ModelSpec
from torch_erm.estimates import mean_estimate
from torch_erm.losses import Target
from torch_erm.training.holdout import holdout_estimate

_MOST_ROWS = 5000
_WIDEST = 16
_LARGE_GAP = 0.15
"""As a share of the test risk."""
_REAL_GAIN = 0.05
_NEGLIGIBLE = 1e-3
"""As a share of the constant's risk."""


def verdict(result: erm.Result, examples: Examples, seed: int) -> str:
    assert examples.test is not None
    train, unseen = _risk(result, examples.train).value, _risk(result, examples.test)
    test, gap = unseen.value, unseen.value - train
    constant = _risk(_rival("poly:0", examples, seed), examples.train).value
    risk = "risk beyond that of perfect predictions" if result.loss == "poisson" else "risk"
    risks = f"its {risk} is {test:.4g} on the test rows and {train:.4g} on the training rows"
    certain = unseen.low > train and gap > _LARGE_GAP * test
    # A few wild predictions make the interval too wide to exclude zero.
    gross = gap > max(2 * train, 0.1 * constant)
    if gap > _NEGLIGIBLE * constant and (certain or gross):
        doubt = "" if certain else ", though the test rows leave the size of that gap in doubt"
        return f"The model overfits: {risks}{doubt}. Try a penalty, a simpler model or more rows."
    size = len(examples.recipe.inputs) + examples.recipe.target.outputs
    width = min(max(min(len(examples.train.y), _MOST_ROWS) // (8 * size), 3), _WIDEST)
    flexible = _rival(f"relu:{width}", examples, seed)
    gains = _row_losses(result, examples.test) - _row_losses(flexible, examples.test)
    gain = mean_estimate(gains, weights=examples.test.weights)
    if gain.low > 0 and gain.value > max(_REAL_GAIN * test, _NEGLIGIBLE * constant):
        return (
            f"The model underfits: its test {risk} is {test:.4g}, where a network with {width} "
            f"hidden units reaches {test - gain.value:.4g}. Try a richer model"
            + (" or a weaker penalty." if result.penalty else ".")
        )
    if constant - train < _REAL_GAIN * constant:
        return (
            f"The model underfits, or the columns say little about the target: {risks}, hardly "
            f"below the {constant:.4g} of a constant."
        )
    return (
        f"The model shows no clear sign of underfitting or overfitting: {risks}, and a small "
        "network does not do clearly better."
    )


def _rival(text: str, examples: Examples, seed: int) -> erm.Result:
    """A quick fit, on the training rows alone."""
    recipe = dataclasses.replace(examples.recipe, scales=False)
    rows, keywords = examples.train.at_most(_MOST_ROWS, seed), models.class_keywords(recipe)
    if keywords:
        keywords["penalty"] = erm.penalties.L2(1e-3)  # Separable classes need one.
    model, loss = models.build_model(ModelSpec.parse(text), recipe, seed), models.build_loss(recipe)
    keywords |= {"restarts": 3 if text.startswith("relu") else None, "max_steps": 100}
    return erm.fit(model, loss, rows.pair, weights=rows.weights, seed=seed, **keywords)


def _risk(result: erm.Result, rows: Part) -> erm.Estimate:
    loss: Any = result.call.loss
    return holdout_estimate(loss, _row_losses(result, rows), weights=rows.weights)


def _row_losses(result: erm.Result, rows: Part) -> torch.Tensor:
    """Zero for a perfect prediction, so that shares of a risk mean something."""
    loss: Any = result.call.loss
    y = torch.from_numpy(2.0 * rows.y - 1 if loss.target is Target.SIGN else rows.y)
    floor = loss(y.clamp(min=1e-300).log(), y) if result.loss == "poisson" else 0
    return loss(result.scores(rows.x).double().cpu(), y) - floor
