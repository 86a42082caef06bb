"""How often each 95% interval is right: `python scripts/long/interval_coverage.py`.

The truth comes from a closed form, but for the classifier's, which is the mean of many exact risks.
"""

import sys

import torch

import torch_erm as erm
from torch_erm import data, losses, penalties

D = 5
LINE, CLASSES = data.LinearGaussian([1.0] * D), data.GaussianClasses([1.0, 0.0])
PLAIN, WITH_BIAS, RIDGE = erm.Affine(D, bias=False), erm.Affine(D), penalties.L2(0.01)


def least_squares_risk(n, bias=False):
    return (1 + 1 / n) * (n - 2) / (n - D - 2) if bias else 1 + D / (n - D - 1)


def sample(source, n, seed):
    return source.sample(n, torch.Generator().manual_seed(seed))


def hold_out(source, loss, n):
    model = erm.Affine(source.in_features)
    with torch.no_grad():
        model.weight.fill_(1.0)
        model.bias.fill_(0.0)
    truth = erm.population_risk(model, loss, source).value
    return lambda seed: (erm.population_risk(model, loss, source, n=n, seed=seed), truth)


def curve(source, **keywords):
    study = erm.learning_curve(PLAIN, losses.squared, source, [40], **keywords)
    return study.estimates[0], least_squares_risk(40)


def folds(count, seed):
    study = erm.cross_validate(PLAIN, losses.squared, sample(LINE, 100, seed), count)
    return study.estimate, least_squares_risk(100 - 100 // count)


def classifier():
    model, keywords = erm.Affine(2), {"penalty": RIDGE}
    truth = erm.learning_curve(model, losses.logistic, CLASSES, [90], 4000, **keywords).estimates[0]

    def trial(seed):
        rows = sample(CLASSES, 100, seed)
        return erm.cross_validate(model, losses.logistic, rows, **keywords).estimate, truth.value

    return trial


def difference(seed):
    study = erm.compare({"a": WITH_BIAS, "b": PLAIN}, losses.squared, sample(LINE, 100, seed))
    return study.difference("a", "b"), least_squares_risk(90, True) - least_squares_risk(90)


def parts(seed):
    study = erm.bias_variance(PLAIN, losses.squared, LINE, 40, 50, 1000, seed=seed)
    return study.estimate, least_squares_risk(40)


def resampled_parts(seed):
    study = erm.bias_variance(PLAIN, losses.squared, sample(LINE, 500, seed), 40, 50, seed=seed)
    return study.estimate, least_squares_risk(40)


def excess(seed):
    study = erm.excess_risk(PLAIN, losses.squared, LINE, 40, 50, reference_size=800, seed=seed)
    return study.estimation, least_squares_risk(40) - 1


CASES = {
    "hold-out, 0-1, 50 rows": hold_out(CLASSES, losses.zero_one, 50),
    "hold-out, ramp, 50 rows": hold_out(CLASSES, losses.ramp, 50),
    "hold-out, squared, 30 rows": hold_out(LINE, losses.squared, 30),
    "hold-out, squared, 300 rows": hold_out(LINE, losses.squared, 300),
    "hold-out, logistic, 100 rows": hold_out(CLASSES, losses.logistic, 100),
    "hold-out, exponential, 100 rows": hold_out(CLASSES, losses.exponential, 100),
    "learning_curve, distribution": lambda seed: curve(LINE, seed=seed),
    "learning_curve, 200 rows": lambda seed: curve(sample(LINE, 200, seed), seed=seed),
    "cross_validate, 10 folds": lambda seed: folds(10, seed),
    "cross_validate, leave-one-out": lambda seed: folds(100, seed),
    "cross_validate, logistic": classifier(),
    "compare, a difference": difference,
    "bias_variance, distribution": parts,
    "bias_variance, 500 rows": resampled_parts,
    "excess_risk, estimation": excess,
}

if __name__ == "__main__":
    trials = int(sys.argv[1]) if sys.argv[1:] else 2000
    for name, trial in CASES.items():
        found = [trial(seed) for seed in range(trials)]
        covered = sum(own.low <= truth <= own.high for own, truth in found) / trials
        print(f"{name:<34}{found[0][0].kind:<13}{covered:.1%}", flush=True)
