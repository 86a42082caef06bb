import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn import linear_model
from sklearn import model_selection as selection
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from torch import nn

import torch_erm as erm
from tests.helpers import close
from torch_erm import Each, losses, penalties
from torch_erm.studies.splits import Kinds, Scheme

GROUPS = np.arange(120) % 17
MSE = "neg_mean_squared_error"


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ({"folds": selection.KFold(7)}, selection.KFold(7)),
        ({"folds": GROUPS}, selection.PredefinedSplit(GROUPS)),
        ({"folds": "loo"}, selection.LeaveOneOut()),
        ({"folds": "loo", "groups": GROUPS}, selection.PredefinedSplit(GROUPS)),
        ({"folds": 6, "ordered": True, "gap": 3}, selection.TimeSeriesSplit(6, gap=3)),
    ],
)
def test_least_squares_equals_scikit_learn(ours, theirs, cross_validate, line):
    study = cross_validate(erm.Affine(4), losses.squared, line, **ours)
    arrays, peer = [part.numpy() for part in line], linear_model.LinearRegression()
    scores = selection.cross_validate(
        peer, *arrays, cv=theirs, scoring=MSE, return_train_score=True
    )
    close(study.test_risk, -scores["test_score"], 1e-7)
    close(study.train_risk, -scores["train_score"])


def test_a_standardised_classifier_equals_scikit_learn(cross_validate, signs):
    x, y = signs[0].numpy() * [1, 1e3, 1e-3, 1], np.where(signs[1] > 0, "yes", "no")
    folds = list(selection.StratifiedKFold(4).split(x, y))
    model, ridge = nn.Sequential(erm.Standardize(4), erm.Affine(4)), penalties.L2(1 / 90)
    study = cross_validate(
        model, losses.logistic, (x, y), folds, penalty=ridge, metrics=[losses.zero_one]
    )
    peer = make_pipeline(
        StandardScaler(), linear_model.LogisticRegression(solver="newton-cholesky", tol=1e-12)
    )
    scores = selection.cross_validate(peer, x, y, cv=folds, scoring=["neg_log_loss", "accuracy"])
    close(study.test_risk, -scores["test_neg_log_loss"], 1e-6)
    close(study.test_metrics["zero_one"], 1 - scores["test_accuracy"])


def test_a_grid_and_its_nested_choice_equal_scikit_learn(cross_validate, line):
    x, y = line[0][:24].numpy(), line[1][:24].numpy()
    strengths, groups = [0.1, 3.0, 1e-3, 0.03], np.arange(24) // 6

    def search(rows):
        peer, grid = linear_model.ElasticNet(l1_ratio=0.5, tol=1e-12), {"alpha": strengths}
        found = selection.GridSearchCV(peer, grid, cv=selection.LeaveOneGroupOut(), scoring=MSE)
        return found.fit(x[rows], y[rows], groups=groups[rows])

    # Their squared loss has a half, so half of their strength is all of ours.
    keywords = {"groups": groups, "penalty": penalties.ElasticNet(Each(strengths), Each(strengths))}
    grid = cross_validate(erm.Affine(4), losses.squared, (x, y), "loo", **keywords)
    whole = search(groups >= 0)
    close([own.value for own in grid.estimates], -whole.cv_results_["mean_test_score"], 1e-5)
    assert grid.best_index == whole.best_index_
    nested = cross_validate(erm.Affine(4), losses.squared, (x, y), "loo", inner="loo", **keywords)
    for fold in range(4):
        peer, test = search(groups != fold), groups == fold
        assert repr(nested.chosen[fold]) == repr(grid.settings[peer.best_index_])
        close(nested.test_risk[fold], -peer.score(x[test], y[test]), 1e-5)


def test_warm_starts_along_a_grid_change_nothing(cross_validate, signs):
    strengths = [1e-3, 1.0, 0.03, 0.3, 1e-2]
    keywords = {"folds": 20, "penalty": penalties.L2(Each(strengths))}
    grid = cross_validate(erm.Affine(4), losses.logistic, signs, **keywords)
    for risks, strength in zip(grid.test_risk, strengths, strict=True):
        keywords["penalty"] = penalties.L2(strength)
        close(
            risks, cross_validate(erm.Affine(4), losses.logistic, signs, **keywords).test_risk, 1e-5
        )


def test_leave_one_out_is_fit_on_the_other_rows(cross_validate, fit, signs):
    (x, y), ridge = signs, penalties.L2(0.05)
    study = cross_validate(erm.Affine(4), losses.logistic, signs, "loo", penalty=ridge)
    result = fit(erm.Affine(4), losses.logistic, (x[1:], y[1:]), test=(x[:1], y[:1]), penalty=ridge)
    close([study.train_risk[0].item(), study.gap[0].item()], [result.train_risk, result.gap], 1e-6)


def test_integer_weights_repeat_rows(cross_validate, line):
    (x, y), counts, ridge = line, torch.arange(120) % 4, penalties.L2(0.5)
    rows, folds = torch.arange(120).repeat_interleave(counts), torch.tensor(GROUPS)
    weighted = cross_validate(
        erm.Affine(4), losses.squared, line, folds, penalty=ridge, weights=counts
    )
    repeated = cross_validate(
        erm.Affine(4), losses.squared, (x[rows], y[rows]), folds[rows], penalty=ridge
    )
    close(weighted.test_risk, repeated.test_risk)
    close(weighted.estimate.value, repeated.estimate.value)


def test_the_estimate_is_the_mean_over_rows_not_folds(cross_validate, line):
    study = cross_validate(erm.Affine(4), losses.squared, line, np.arange(120) < 20)
    close(study.estimate.value, (5 * study.test_risk[0] + study.test_risk[1]) / 6)
    assert study.estimate.low == 0


def test_dates_order_the_rows(cross_validate, line):
    days = pd.Series(pd.date_range("2024-01-01", periods=30).repeat(4)).sample(
        frac=1, random_state=0
    )
    study = cross_validate(erm.Affine(4), losses.squared, line, 4, groups=days, ordered=True, gap=2)
    for fold in range(4):
        train, test = (days.iloc[rows] for rows in study.splits[fold])
        assert (test.min() - train.max()).days == 3


@given(st.lists(st.integers(5, 30), min_size=2, max_size=4), st.integers(2, 5), st.integers(0, 99))
def test_folds_share_out_every_class(counts, folds, seed):
    labels = np.repeat(np.arange(len(counts)), counts)
    strata = Kinds.read("y", labels, len(labels))
    splits = Scheme(len(labels), strata, None, False, 0).split(folds, seed)
    assert sorted(torch.cat(splits.tests).tolist()) == list(range(len(labels)))
    shares = np.array([np.bincount(labels[test]) for test in splits.tests])
    assert np.ptp(shares, axis=0).max() <= 1
    assert np.ptp(shares.sum(1)) <= 1


@given(st.lists(st.integers(1, 9), min_size=5, max_size=12), st.integers(2, 5), st.integers(0, 99))
def test_a_group_stays_in_one_fold(counts, folds, seed):
    groups = np.repeat(np.arange(len(counts)), counts)
    scheme = Scheme(len(groups), None, Kinds.read("groups", groups, len(groups)), False, 0)
    splits = scheme.split(folds, seed)
    assert len(splits) == folds
    assert sum(len(set(groups[test.numpy()])) for test in splits.tests) == len(counts)
