"""The modules, losses and keywords that the options stand for."""

import importlib
import inspect
import math
import os
import sys
from argparse import Namespace
from typing import Any

import numpy as np
import torch
from torch import nn

import torch_erm as erm
from torch_erm import losses, penalties
from torch_erm.cli.encode import Encode
from torch_erm.cli.recipe import Recipe
from torch_erm.cli.specs import LossSpec, ModelSpec
from torch_erm.problem.modules import float_dtype
from torch_erm.training.environment import isolated

MOST_WEIGHTS = 100_000_000


def build_model(spec: ModelSpec, recipe: Recipe, seed: int = 0) -> nn.Module:
    """The model behind the recipe's layers. Built-in ones are in float64, as tables are."""
    with isolated(seed, torch.device("cpu")):
        model = _bare_model(spec, len(recipe.inputs), recipe.target.outputs)
    layers: list[nn.Module] = []
    if recipe.encodes:
        categories = [len(feature.categories) for feature in recipe.features if feature.categories]
        layers.append(Encode(len(recipe.features) - len(categories), categories))
    # Without a penalty, units make no difference to the classes that are linear in their weights.
    if recipe.scales or spec.family not in ("affine", "poly"):
        layers.append(erm.Standardize(len(recipe.inputs)).to(float_dtype(model)))
    return nn.Sequential(*layers, model) if layers else model


def _bare_model(spec: ModelSpec, inputs: int, outputs: int) -> nn.Module:
    if spec.family == "affine":
        return erm.Affine(inputs, outputs).double()
    if spec.family == "poly":
        return erm.Polynomial(inputs, spec.sizes[0], outputs).double()
    if spec.family == "own":
        return _own_model(spec.text, inputs, outputs)
    widths = (inputs, *spec.sizes, outputs)
    if (count := sum(map(int.__mul__, widths, widths[1:]))) > MOST_WEIGHTS:
        raise ValueError(f"{spec.text} has {count:,} weights; the limit is {MOST_WEIGHTS:,}")
    return erm.ReLUNet(*widths).double()


def _own_model(text: str, inputs: int, outputs: int) -> nn.Module:
    module, _, name = text.partition(":")
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    try:
        make = getattr(importlib.import_module(module), name)
        parameters = inspect.signature(make).parameters.values()
        positional = [p for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD]
        # A later parameter with a default, such as a hidden width, keeps it.
        wanted = [p for p in positional[1:2] if p.default is p.empty or _names_outputs(p.name)]
        model = make(*(inputs, outputs)[: len(positional[:1]) + len(wanted)])
    except Exception as error:
        raise ValueError(
            f"cannot make {text}(in_features, out_features): {type(error).__name__}: {error}"
        ) from error
    if not isinstance(model, nn.Module):
        raise ValueError(f"{text} gives a {type(model).__name__}, not a torch.nn.Module")
    return model


def _names_outputs(parameter: str) -> bool:
    return "class" in parameter or ("out" in parameter and "drop" not in parameter)


def build_loss(recipe: Recipe) -> losses.Loss:
    spec = LossSpec.parse(recipe.target.loss)
    found = getattr(losses, spec.name)
    return found if spec.setting is None else found(spec.setting)


def fit_keywords(arguments: Namespace, recipe: Recipe) -> dict[str, Any]:
    """What `fit` and the studies are told alike."""
    keywords = {
        name: getattr(arguments, name)
        for name in ("seed", "restarts", "max_steps", "tol", "device")
    }
    if arguments.l1 and arguments.l2:
        keywords["penalty"] = penalties.ElasticNet(arguments.l1, arguments.l2)
    elif arguments.l1 or arguments.l2:
        keywords["penalty"] = (penalties.L1 if arguments.l1 else penalties.L2)(
            arguments.l1 or arguments.l2
        )
    return keywords | class_keywords(recipe)


def class_keywords(recipe: Recipe) -> dict[str, Any]:
    if (labels := recipe.target.labels) is None:
        return {}
    return {"classes": list(range(len(labels))), "metrics": [losses.zero_one]}


def stratify(recipe: Recipe, y: Any, per_class: int, smallest: float = math.inf) -> bool:
    """Whether each class has enough rows, and the smallest training set has room for them all."""
    labels = recipe.target.labels
    return labels is not None and len(labels) <= smallest and int(np.bincount(y).min()) >= per_class


def predicted(result: erm.Result, recipe: Recipe, x: Any) -> Any:
    """Class indices, or values on the target's scale: the Poisson loss fits log-rates."""
    found = result.predict(x)
    return (found.exp() if recipe.target.loss == "poisson" else found).numpy(force=True)


def coefficients(spec: ModelSpec, recipe: Recipe, model: nn.Module) -> dict[str, Any] | None:
    """An affine model's intercept and weights, in the columns' own units."""
    if spec.family != "affine":
        return None
    *before, affine = model if isinstance(model, nn.Sequential) else [model]
    assert isinstance(affine, erm.Affine)
    assert affine.bias is not None
    weight, bias = affine.weight.detach(), affine.bias.detach()
    if before and isinstance(scaling := before[-1], erm.Standardize):
        weight = weight / scaling.scale
        bias = bias - weight @ scaling.mean
    values = torch.column_stack([bias, weight]).T.squeeze(1).tolist()
    return dict(zip(["(intercept)", *recipe.inputs], values, strict=True))
