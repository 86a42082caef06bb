import numpy as np
import pandas as pd
import pytest
import torch

import torch_erm as erm
from tests.helpers import close
from torch_erm import data, losses


def read_only(values):
    copy = values.copy()
    copy.flags.writeable = False
    return copy


@pytest.mark.parametrize(
    "wrap",
    [
        pd.DataFrame,
        lambda a: pd.DataFrame(a).convert_dtypes(),
        lambda a: a.tolist(),
        lambda a: a.astype(object),
        lambda a: a.astype(">f8"),
        lambda a: a[::-1].copy()[::-1],
        np.asfortranarray,
        read_only,
        lambda a: torch.tensor(a, requires_grad=True),
    ],
)
def test_any_container_gives_the_same_fit(fit, line, wrap):
    expected = fit(erm.Affine(4), losses.squared, line)
    x, y = (wrap(part.numpy()) for part in line)
    close(fit(erm.Affine(4), losses.squared, (x, y)).predict(x), expected.predict(line[0]))


def test_columns_are_matched_by_name(fit, line):
    frame, y = pd.DataFrame(line[0].numpy(), columns=list("abcd")), line[1]
    shuffled = frame[list("dbca")].assign(note="extra")
    result = fit(erm.Affine(4), losses.squared, (frame, y), test=(shuffled, y))
    assert result.gap == pytest.approx(0, abs=1e-12)
    close(result.predict(shuffled), result.predict(frame))
    with pytest.raises(ValueError, match=r"lacks the training columns \['c'\]"):
        result.predict(frame.rename(columns={"c": "C"}))


@pytest.mark.parametrize(
    ("source", "loss", "model"),
    [
        (data.LinearGaussian([1.0, -2.0], bias=0.5), losses.squared, erm.Affine(2)),
        (data.NoisyCurve(), losses.squared, erm.Polynomial(1, 9)),
        (data.Teacher(erm.Affine(2), 2, noise=0.5), losses.squared, erm.Affine(2)),
        (data.GaussianClasses([0.5, -0.3]), losses.logistic, erm.Affine(2)),
    ],
)
def test_a_large_sample_recovers_the_best_predictor(fit, source, loss, model):
    x, y = source.sample(50_000, torch.Generator().manual_seed(1))
    assert torch.equal(y, source.sample(50_000, torch.Generator().manual_seed(1))[1])
    fit(model, loss, (x, y))
    assert (model(x)[:, 0] - source.best_predictor(x)).square().mean() < 1e-3
