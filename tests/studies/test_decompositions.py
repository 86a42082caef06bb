import numpy as np
import pytest
import torch
from scipy import stats

import torch_erm as erm
from tests.helpers import close
from tests.studies.helpers import Own, OwnWithBest
from torch_erm import data, losses, penalties, solvers


def test_bias_and_variance_of_ridge_on_a_fixed_design(device):
    x = torch.randn(20, 4, dtype=torch.float64)
    source, best = data.FixedDesign(x, lambda x: x.sum(1), noise=1.5), x.sum(1)
    hat = x @ torch.linalg.solve(x.T @ x + 10 * torch.eye(4), x.T)
    model, ridge = erm.Affine(4, bias=False), penalties.L2(1.0)
    parts = erm.bias_variance(
        model, losses.squared, source, 20, 2000, 20, penalty=ridge, device=device
    )
    assert parts.noise == 2.25
    close(parts.squared_bias, (hat @ best - best).square().mean(), 0.05)
    close(parts.variance, 2.25 * hat.square().sum() / 20, 0.05)
    close(parts.mean_prediction, hat @ best, atol=0.05)
    close(parts.noise + parts.squared_bias + parts.variance, parts.test_risk.mean())


def test_least_squares_has_no_bias():
    parts = erm.bias_variance(erm.Affine(3, bias=False), losses.squared, OwnWithBest(), 20, 500)
    close([parts.noise, parts.variance], [1, 3 / 16], 0.1)
    assert parts.squared_bias < 2e-3


def test_without_the_best_predictor_noise_and_bias_stay_together(line):
    (x, y), model = line, erm.Polynomial(4, 0)
    parts = erm.bias_variance(model, losses.squared, (x[:30], y[:30]), repeats=2000, test=line)
    assert (parts.noise, parts.squared_bias) == (None, None)
    close(parts.variance, y[:30].var(correction=0) / 30, 0.1)
    close(parts.noise_and_bias, (y - y[:30].mean()).square().mean(), 0.01)
    assert "no best predictor" in repr(parts)
    assert "no best predictor" in repr(
        erm.bias_variance(erm.Affine(3), losses.squared, Own(), 9, 2)
    )


def test_excess_risk_of_a_line_without_its_intercept(device):
    source, model = data.LinearGaussian([1.0] * 3, bias=2.0), erm.Affine(3, bias=False)
    parts = erm.excess_risk(model, losses.squared, source, 40, 600, device=device)
    assert (parts.bayes_risk, parts.optimisation.value) == (1, 0)
    assert (parts.approximation.value, parts.approximation.kind) == (
        pytest.approx(4, 1e-3),
        "upper",
    )
    # The missing intercept acts as noise, of variance 4.
    close(parts.estimation.value, 5 * 3 / 36, 0.1)
    close(parts.total.value, parts.excess.mean())


def test_a_constraint_costs_approximation_and_a_penalty_estimation():
    source, model = data.LinearGaussian([3.0, 0.0, 0.0]), erm.Affine(3, bias=False)

    def parts(**keywords):
        study = erm.excess_risk(
            model, losses.squared, source, 2000, 5, reference_size=20_000, **keywords
        )
        return study.approximation.value, study.estimation.value

    close(parts(constraint=penalties.L2Ball(1)), [4, 0], atol=0.02)
    close(parts(penalty=penalties.L2(2.0)), [0, 2.25], atol=0.1)


def test_a_solver_that_stops_short_costs_optimisation_alone():
    source, keywords = data.GaussianClasses([1.0, 0.0]), {"reference_size": 5000}
    short = solvers.FirstOrder(torch.optim.SGD, lr=0.01, epochs=2)
    solved, stopped = (
        erm.excess_risk(erm.Affine(2), losses.logistic, source, 200, 10, solver=solver, **keywords)
        for solver in (None, short)
    )
    assert 0 < solved.approximation.value < 1e-3
    close(stopped.estimation.value, solved.estimation.value, 1e-4)
    assert stopped.optimisation.low > 0.1
    frame = stopped.to_frame()
    close(frame.approximation + frame.estimation + frame.optimisation, frame.excess)


@pytest.mark.filterwarnings("ignore::torch_erm.ConvergenceWarning")
def test_a_net_is_judged_against_its_default_restarts():
    source, net = data.Teacher(erm.ReLUNet(1, 1, 1), 1, noise=0.1), erm.ReLUNet(1, 1, 1)
    parts = erm.excess_risk(net, losses.squared, source, 20, 2, 200, reference_size=50, max_steps=1)
    assert sum(parts.status_counts.values()) == 7
    close(
        sum(getattr(parts, n).value for n in ("approximation", "estimation", "optimisation")),
        parts.total.value,
    )


def test_a_users_best_predictor_serves_without_a_bayes_risk():
    model = erm.Affine(3, bias=False)
    parts = erm.excess_risk(model, losses.squared, OwnWithBest(), 20, 300, 2000, reference_size=99)
    close([parts.bayes_risk, parts.estimation.value], [1, 3 / 16], 0.15)
    close(parts.approximation.value, 0)


class Recorded(data.LinearGaussian):
    def sample(self, n, generator):
        self.samples.append(super().sample(n, generator))
        return self.samples[-1]


def test_uniform_deviation_finds_the_supremum_over_a_disc(device):
    source, source.samples = Recorded([1.0, 0.0]), []
    model, disc = erm.Affine(2, bias=False), penalties.L2Ball(2)
    study = erm.uniform_deviation(
        model, losses.squared, source, 15, 3, constraint=disc, reference_size=4000, device=device
    )
    radii, angles = np.meshgrid(np.linspace(0, 2, 21), np.linspace(0, 2 * np.pi, 2000))
    w = torch.tensor(np.stack([radii * np.cos(angles), radii * np.sin(angles)])).flatten(1)
    true = 1 + (w[0] - 1) ** 2 + w[1] ** 2
    suprema = [
        (true - (x @ w - y[:, None]).square().mean(0)).abs().max() for x, y in source.samples[-3:]
    ]
    close(study.deviations, suprema, 0.02)
    assert (study.deviations.cpu() <= torch.stack(suprema) + 1e-3).all()
    assert (study.deviations > study.gap.abs()).all()
    assert (study.estimate.kind, study.estimate.high) == ("lower", np.inf)


class Certain:
    """Every label is +1, so a threshold's risk is the distribution function of x."""

    def sample(self, n, generator):
        return torch.rand(n, 1, generator=generator), torch.ones(n)


def test_uniform_deviation_of_thresholds_is_kolmogorovs_statistic():
    study = erm.uniform_deviation(
        erm.Thresholds(), losses.zero_one, Certain(), 25, 60, test_size=5000, classes=[-1, 1]
    )
    close(study.value, stats.kstwo(25).mean(), 0.1)


def test_the_deviation_of_errors_shrinks_with_n():
    source, keywords = data.GaussianClasses([0.5, 0.0]), {"starts": 2, "reference_size": 1000}
    small, large = (
        erm.uniform_deviation(erm.Affine(2), losses.zero_one, source, n, 2, **keywords)
        for n in (20, 200)
    )
    assert small.value > 1.5 * large.value > 1.5 * large.gap.abs().mean()
