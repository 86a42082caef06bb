import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import integrate, stats
from torch import nn

import torch_erm as erm
from tests.helpers import close
from torch_erm import data, losses
from torch_erm.data.integrals import normal_mean

LINE = data.LinearGaussian([1.0, -2.0], bias=0.5, noise=0.7)
DESIGN = data.FixedDesign(np.arange(10.0).reshape(5, 2) / 5, lambda x: x.prod(1), noise=0.7)
CURVE = data.NoisyCurve(torch.exp, noise=0.7, low=-1, high=2)
TEACHER = data.Teacher(erm.ReLUNet(2, 3, 2), 2, noise=0.7)
CLASSES = data.GaussianClasses([0.6, -0.8])
FLIPPED = data.LabelNoise(CLASSES, 0.2)
OF_RESIDUAL = [losses.squared, losses.absolute, losses.huber(0.5), losses.pinball(0.8)]
OF_MARGIN = [
    getattr(losses, name)
    for name in ("zero_one", "logistic", "exponential", "hinge", "squared_hinge", "ramp", "squared")
]
PAIRS = [(source, loss) for source in (LINE, DESIGN) for loss in OF_RESIDUAL]
PAIRS += [(source, loss) for source in (CLASSES, FLIPPED) for loss in OF_MARGIN]
PAIRS += [(CURVE, losses.squared)]


def name(value):
    return getattr(value, "name", type(value).__name__)


def sampled_risk(source, loss, predict):
    x, y = source.sample(40_000, torch.Generator().manual_seed(1))
    values = loss(predict(x), y.double())
    return pytest.approx(float(values.mean()), abs=4 * float(values.std()) / 200)


@pytest.mark.parametrize(("source", "loss"), PAIRS, ids=name)
def test_exact_risk_equals_the_mean_over_a_large_sample(source, loss):
    model = erm.Affine(source.sample(1)[0].shape[1]).double().requires_grad_(False)
    risk = erm.population_risk(model, loss, source)
    assert risk.kind == "exact"
    assert risk.value == sampled_risk(source, loss, lambda x: model(x)[:, 0])
    assert risk.value > source.bayes_risk(loss)


@pytest.mark.parametrize(("source", "loss"), [*PAIRS, (TEACHER, losses.squared)], ids=name)
def test_the_best_predictor_has_the_bayes_risk(source, loss):
    assert source.bayes_risk(loss) == sampled_risk(
        source, loss, lambda x: source.best_predictor(x, loss)
    )


@pytest.mark.parametrize("loss", OF_MARGIN, ids=name)
@pytest.mark.parametrize("rate", [0, 0.2])
def test_no_score_beats_the_best_predictor(loss, rate):
    x = CLASSES.sample(20)[0]
    plus, minus = (stats.multivariate_normal(s * CLASSES.mean).pdf(x) for s in (1, -1))
    p = torch.tensor(rate + (1 - 2 * rate) * plus / (plus + minus))

    def risk(scores):
        return p * loss(scores, torch.ones_like(p)) + (1 - p) * loss(scores, -torch.ones_like(p))

    least = risk(data.LabelNoise(CLASSES, rate).best_predictor(x, loss))
    for score in np.linspace(-4, 4, 41):
        assert (least <= risk(torch.full_like(p, score)) + 1e-12).all()


def test_bayes_risks_in_closed_form():
    error = stats.norm.cdf(-1)
    assert CLASSES.bayes_risk() == pytest.approx(error, rel=1e-10)
    assert CLASSES.bayes_risk(losses.exponential) == pytest.approx(math.exp(-0.5), rel=1e-10)
    assert FLIPPED.bayes_risk() == pytest.approx(0.2 + 0.6 * error, rel=1e-10)
    assert data.LabelNoise(CLASSES, 0.5).bayes_risk(losses.logistic) == pytest.approx(math.log(2))
    assert (LINE.bayes_risk(), TEACHER.bayes_risk()) == pytest.approx((0.49, 0.98))
    assert LINE.bayes_risk(losses.absolute) == pytest.approx(0.7 * math.sqrt(2 / math.pi))
    pinball = 0.7 * stats.norm.pdf(stats.norm.ppf(0.8))
    assert LINE.bayes_risk(losses.pinball(0.8)) == pytest.approx(pinball)


@given(st.floats(-5, 5), st.floats(0.01, 20))
def test_normal_mean_across_a_kink(mean, spread):
    found = normal_mean(torch.relu, *torch.tensor([mean, spread], dtype=torch.float64), [0.0])
    close(found, mean * stats.norm.cdf(mean / spread) + spread * stats.norm.pdf(mean / spread))


def test_a_polynomials_risk_on_a_curve_equals_quadrature():
    model = erm.fit(erm.Polynomial(1, 6), losses.squared, CURVE.sample(15)).model
    powers = model.coefficients().detach().flatten().numpy()
    area = integrate.quad(lambda x: (np.polyval(powers, x) - np.exp(x)) ** 2, -1, 2)[0]
    assert erm.population_risk(model, losses.squared, CURVE).value == pytest.approx(area / 3 + 0.49)


def test_a_curve_with_a_jump_is_sampled():
    step = data.NoisyCurve(lambda x: x > 0.3)
    assert erm.population_risk(erm.Affine(1), losses.squared, step).kind == "approximate"


@pytest.mark.parametrize("source", [LINE, DESIGN, CURVE, TEACHER, CLASSES, FLIPPED], ids=name)
def test_samples_come_from_the_generator_alone(source):
    state = torch.get_rng_state()
    one, same, other = (source.sample(30, torch.Generator().manual_seed(s)) for s in (1, 1, 2))
    assert all(map(torch.equal, one, same))
    assert not torch.equal(one[1], other[1])
    assert torch.equal(state, torch.get_rng_state())


def test_a_teacher_is_a_copy_in_eval_mode():
    module = nn.Sequential(nn.Linear(2, 1), nn.Dropout())
    source = data.Teacher(module, 2)
    x, y = source.sample(10)
    close(y, module[0](x.float())[:, 0], atol=1e-6)
    nn.init.zeros_(module[0].weight)
    close(source.best_predictor(x), y)


def test_label_noise_spreads_over_the_other_classes():
    class Cats:
        def sample(self, n, generator):
            return torch.zeros(n, 1), ["cat"] * n

    y = data.LabelNoise(Cats(), 0.4, ["ant", "cat", "dog"]).sample(10_000)[1]
    close(np.unique(y, return_counts=True)[1] / 10_000, [0.2, 0.6, 0.2], atol=0.02)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: data.LinearGaussian([[1.0]]), "one number per feature"),
        (lambda: data.LinearGaussian([1.0], bias=math.nan), "bias must be finite"),
        (lambda: data.LinearGaussian([1.0], noise=-1), "noise"),
        (lambda: data.NoisyCurve(low=1, high=0), "high - low"),
        (lambda: data.NoisyCurve(lambda x: 1.0).sample(3), "a value for each of 3 rows"),
        (lambda: data.FixedDesign([1, 2], torch.sum), "a value for each of 2 rows"),
        (lambda: data.LabelNoise(CLASSES, 10), "below 1"),
        (lambda: LINE.sample(0), "at least 1"),
        (lambda: LINE.bayes_risk(losses.poisson), "does not know the best predictor"),
        (lambda: CLASSES.bayes_risk(losses.absolute), "does not know the best predictor"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(ValueError, match=message):
        call()
