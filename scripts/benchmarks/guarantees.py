"""How often each bound fails, over 2,000 samples whose true risk is known."""

import collections
import math

import torch
from scipy.stats import binom

import torch_erm as erm
from torch_erm import Each, data, losses
from torch_erm.capacity import bounds
from torch_erm.estimates import clopper_pearson

SAMPLES, DELTA = 2000, 0.05


def show(scenario, failures):
    rates = ", ".join(f"{name} {count / SAMPLES:.2%}" for name, count in failures.items())
    worst, verdict = max(failures.values()), ""
    if worst > DELTA * SAMPLES:
        # A tight bound fails with a chance just under δ, so its observed rate may lie above.
        by_chance = clopper_pearson(worst, SAMPLES, side="lower")[0] <= DELTA
        verdict = ", exceeded within sampling error" if by_chance else ", MISSED"
    print(f"  {scenario}: {rates} (target at most {DELTA:.0%}{verdict})", flush=True)


def certify_each(scenario, fits, risks):
    failures = collections.Counter()
    for number, risk in enumerate(risks.tolist()):
        certificate = erm.certify(fits[number], DELTA, candidates=1)
        for row in certificate:
            if row.applies:
                failures[row.name] += row.value < risk
        failures["best"] += certificate.value < risk
    show(scenario, failures)


def threshold_risk(threshold, noise):
    return noise + (1 - 2 * noise) * (threshold.clamp(0, 1) - 0.3).abs()


def threshold_samples(n, noise):
    x = torch.rand(SAMPLES, n).double()
    return x, 2 * ((x > 0.3) ^ (torch.rand(SAMPLES, n) < noise)) - 1


def thresholds(n, noise):
    x, y = threshold_samples(n, noise)
    fits = erm.fit_many(erm.Thresholds(), losses.zero_one, (Each(x), Each(y)))
    risks = threshold_risk(fits.params["threshold"], noise)
    certify_each(f"thresholds, n = {n}, noise {noise}", fits, risks)


def coins(n, size):
    """Independent hypotheses, all of risk 1/2, for which the union bound is nearly tight."""
    x, y = torch.randn(SAMPLES, n, size), torch.randn(SAMPLES, n).sign()
    rules = erm.FiniteClass([lambda x, j=j: x[:, j] for j in range(size)])
    fits = erm.fit_many(rules, losses.zero_one, (Each(x), Each(y)))
    certify_each(f"{size} coins, n = {n}", fits, torch.full((SAMPLES,), 0.5))
    tail = max(p for p in binom.cdf(range(n), n, 0.5) if p <= DELTA / size)
    print(f"    the finite class bound fails with chance {1 - (1 - tail) ** size:.2%} exactly")


def half_planes(n, noise):
    source = data.LabelNoise(data.GaussianClasses([2.0, 0.0]), noise)
    train, test = (
        tuple(Each(part.unflatten(0, (SAMPLES, n))) for part in source.sample(SAMPLES * n))
        for _ in range(2)
    )
    ridge = erm.penalties.L2(1e-2)
    fits = erm.fit_many(erm.Affine(2), losses.squared_hinge, train, test=test, penalty=ridge)
    weight, bias = fits.params["weight"][:, 0], fits.params["bias"][:, 0]
    margins = (2 * weight[:, 0] + torch.stack([bias, -bias])) / weight.norm(dim=1)
    risks = noise + (1 - 2 * noise) * torch.special.ndtr(-margins).mean(0)
    certify_each(f"half-planes, n = {n}, noise {noise}", fits, risks)


def formulas(n, noise, draws=64):
    """Against the exact uniform deviation of thresholds, which no choice of hypothesis exceeds."""
    x, y = threshold_samples(n, noise)
    x, order = x.sort(1)
    y = y.gather(1, order)
    ends = torch.nn.functional.pad(x, (1, 0)), torch.nn.functional.pad(x, (0, 1), value=1)
    # Between two rows the training risk is constant, and the true risk is largest at an end.
    worst = torch.maximum(*(threshold_risk(end, noise) for end in ends))
    errors = (y < 0).sum(1, keepdim=True) + torch.nn.functional.pad(y.cumsum(1), (1, 0))
    deviation = (worst - errors / n).amax(1)
    # With distinct points, every sample gives the loss class the same complexity.
    signs = 2.0 * torch.randint(2, (SAMPLES, draws, n)) - 1
    sampled = signs.cumsum(2).amax(2).clamp(min=0).mean(1) / n
    complexity = float(sampled.mean())
    risks = [bounds.growth_risk(k, n, lambda m: math.log(m + 1), DELTA) for k in range(n + 1)]
    slack = math.sqrt(2 * math.log(1 / DELTA) / (draws * n))
    failed = {
        "hypergeometric": (worst > torch.tensor(risks)[errors]).any(1),
        "growth": deviation > bounds.growth_gap(math.log(n + 1), n, DELTA),
        "Rademacher": deviation > bounds.rademacher_gap(complexity, n, DELTA),
        "sampled complexity": complexity > sampled + slack,
    }
    show(f"formulas, n = {n}, noise {noise}", {name: int(f.sum()) for name, f in failed.items()})
    chain = [deviation.mean(), 2 * complexity, 2 * bounds.massart(math.log(n + 1), n)]
    print("    mean deviation {:.3f} ≤ 2 Rad {:.3f} ≤ 2 Massart {:.3f}".format(*chain))


def main():
    torch.manual_seed(0)
    for n, noise in [(3, 0.0), (20, 0.45), (200, 0.0), (200, 0.45)]:
        formulas(n, noise)
    thresholds(4, 0.0)
    coins(60, 16)
    half_planes(20, 0.4)
    half_planes(300, 0.05)
