import numpy as np
import pytest
import torch
from scipy import stats

import torch_erm as erm
from tests.helpers import close
from tests.studies.helpers import Own, near_mean
from torch_erm import data, losses, penalties


def test_models_share_the_folds_of_cross_validate(cross_validate, line, device):
    ridge = {"penalty": penalties.L2(5.0)}
    models = {"plain": erm.Affine(4), "ridge": (erm.Affine(4), ridge)}
    study = erm.compare(models, losses.squared, line, 5, seed=3, device=device)
    for risks, keywords in zip(study.test_risk, ({}, ridge), strict=True):
        alone = cross_validate(erm.Affine(4), losses.squared, line, 5, seed=3, **keywords)
        close(risks, alone.test_risk)
    assert study.best == "plain"
    assert study.differences["ridge"].low > 0


def test_a_difference_has_the_corrected_interval_of_paired_folds(line):
    models = {1: erm.Polynomial(4, 1), 2: erm.Polynomial(4, 2)}
    study = erm.compare(models, losses.squared, line, 2)
    paired = (study.test_risk[1] - study.test_risk[0]).numpy()
    error = np.sqrt((1 / 2 + 60 / 60) * paired.var(ddof=1))
    found = study.difference(2, 1)
    close([found.low, found.high], stats.t.interval(0.95, 1, paired.mean(), error))


def test_models_share_the_samples_of_a_distribution(device):
    models = {"a": erm.Affine(3), "same": torch.nn.Linear(3, 1), "b": erm.Affine(3, bias=False)}
    keywords = {"n": 15, "repeats": 300, "test_size": 100, "device": device}
    study = erm.compare(models, losses.squared, Own(), **keywords)
    close(study.test_risk[0], study.test_risk[1])
    near_mean(study.test_risk[2], 1 + 3 / 11)
    difference = study.difference("a", "b")
    assert 0 < difference.low < (16 / 15) * (13 / 10) - 14 / 11 < difference.high


def test_train_risk_falls_with_the_degree_while_test_risk_turns():
    models = {degree: erm.Polynomial(1, degree) for degree in (0, 1, 3, 8, 10)}
    source = data.NoisyCurve(lambda x: (x / 6).sin(), low=1990, high=2025)
    study = erm.compare(models, losses.squared, source, n=20)
    assert (study.train_risk.diff(dim=0) <= 1e-12).all()
    assert study.best == 3
    with pytest.raises(KeyError, match="not among the models"):
        study.difference(3, 4)
