"""Every loss against its own declarations, finite differences and high-precision values."""

import math

import mpmath
import pytest
import torch
from torch import nn

from tests.helpers import close
from torch_erm import losses
from torch_erm.losses import Loss, Target

BUILT_IN = [value for value in vars(losses).values() if isinstance(value, Loss)]
EVERY = [*BUILT_IN, losses.huber(0.7), losses.pinball(0.2), losses.margin(lambda m: (1 - m) ** 4)]
every_loss = pytest.mark.parametrize("loss", EVERY, ids=repr)
minimisable = pytest.mark.parametrize("loss", [f for f in EVERY if f.minimisable], ids=repr)


def draw(loss, rows=400, scale=3.0):
    prediction = scale * torch.randn(rows, 3 if loss.target is Target.CLASS else 1).double()
    target = {
        Target.REAL: torch.randn(rows).double(),
        Target.COUNT: torch.randint(6, (rows,)).double(),
        Target.CLASS: torch.randint(3, (rows,)),
    }.get(loss.target, torch.randn(rows).sign().double())
    return prediction, target


@every_loss
def test_values_lie_in_the_declared_range(loss):
    values = loss(*draw(loss, scale=30))
    assert values.shape == (400,)
    assert loss.range[0] <= values.min() <= values.max() <= loss.range[1]


@every_loss
def test_convexity_is_as_declared(loss):
    (a, y), b = draw(loss), draw(loss)[0]
    holds = bool((loss((a + b) / 2, y) <= (loss(a, y) + loss(b, y)) / 2 + 1e-9).all())
    assert holds or not loss.convex
    assert holds == loss.convex or loss not in BUILT_IN


@minimisable
def test_lipschitz_constant_is_tight(loss):
    prediction, y = draw(loss, scale=20)
    steepest = float(loss.slopes(prediction.T, y[None]).norm(dim=0).max())
    if math.isinf(loss.lipschitz):
        assert steepest > 50
    else:
        assert steepest == pytest.approx(loss.lipschitz, rel=1e-6)


@minimisable
def test_smoothness_is_as_declared(loss):
    y = draw(loss, 1)[1].expand(1, 40001)
    u = torch.linspace(-4, 4, 40001).double().expand(3 if loss.target is Target.CLASS else 1, -1)
    jump = loss.slopes(u * torch.arange(1, len(u) + 1)[:, None], y).diff().abs().max()
    assert (jump < 0.1) == loss.smooth or loss.name == "margin"


@minimisable
def test_derivatives_match_finite_differences_and_autograd(loss):
    prediction, target = draw(loss, 50)
    u, y, step = prediction.T, target[None], 1e-6
    for k, bump in enumerate(step * torch.eye(len(u)).double()[..., None]):
        slope = (loss.values(u + bump, y) - loss.values(u - bump, y)) / (2 * step)
        curvature = (loss.slopes(u + bump, y) - loss.slopes(u - bump, y)) / (2 * step)
        close(loss.slopes(u, y)[k], slope, 1e-6, 1e-7)
        close(loss.curvatures(u, y)[k], curvature, 1e-6, 1e-7)
    close(loss.slopes(u, y), Loss.slopes(loss, u, y))
    close(loss.curvatures(u, y), Loss.curvatures(loss, u, y))


@minimisable
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_extremes_give_no_nan(loss, dtype):
    scores = torch.tensor([0, 1, -1, 40, -40, 1000, -1000], dtype=dtype)
    u = torch.stack([scores, -scores, 0 * scores]) if loss.target is Target.CLASS else scores[None]
    y = torch.ones(1, 7, dtype=torch.long if loss.target is Target.CLASS else dtype)
    for found in (loss.values(u, y), loss.slopes(u, y), loss.curvatures(u, y)):
        assert found.dtype == dtype
        assert not found.isnan().any()
        assert found.isfinite().all() or math.isinf(loss.lipschitz)


@pytest.mark.parametrize("loss", [f for f in EVERY if f.pieces(torch.ones(1))], ids=repr)
def test_dual_form_gives_the_same_values(loss):
    prediction, y = draw(loss, 50)
    low, high, centre, softness = loss.pieces(y)
    alpha = low + (high - low) * torch.linspace(0, 1, 4001).double()[:, None]
    best = (alpha * (prediction[:, 0] - centre) - softness * alpha**2 / 2).amax(0)
    close(loss(prediction, y), best, atol=1e-7)


@pytest.mark.parametrize("m", [0, 1e-9, 40, -40, 700, -700, 1000, -1000])
@pytest.mark.parametrize("name", ["logistic", "cross_entropy"])
def test_logistic_tails_keep_their_digits(name, m):
    with mpmath.workdps(50):
        e = mpmath.exp(-mpmath.mpf(m))
        exact = [float(v) for v in (mpmath.log1p(e), -e / (1 + e), e / (1 + e) ** 2)]
    loss, score = getattr(losses, name), torch.tensor([float(m)], dtype=torch.float64)
    score.requires_grad_()
    u = score[None] if name == "logistic" else torch.stack([0 * score, score])
    y = torch.ones(1, dtype=torch.long)
    value = loss(u.T, y)
    (slope,) = torch.autograd.grad(value.sum(), score, create_graph=True)
    (curvature,) = torch.autograd.grad(slope.sum(), score)
    close(torch.cat([value, slope, curvature]), exact, 1e-12, 0)
    u = u.detach()
    close(
        [loss.slopes(u, y[None])[-1, 0], loss.curvatures(u, y[None])[-1, -1, 0]],
        exact[1:],
        1e-12,
        0,
    )


@pytest.mark.parametrize(
    ("loss", "peer"),
    [
        (losses.squared, nn.MSELoss(reduction="none")),
        (losses.absolute, nn.L1Loss(reduction="none")),
        (losses.huber(0.7), nn.HuberLoss(reduction="none", delta=0.7)),
        (losses.poisson, nn.PoissonNLLLoss(reduction="none")),
        (losses.logistic, nn.SoftMarginLoss(reduction="none")),
        (losses.cross_entropy, nn.CrossEntropyLoss(reduction="none")),
    ],
    ids=repr,
)
def test_values_match_torch(loss, peer):
    prediction, y = draw(loss)
    close(loss(prediction, y), peer(prediction.squeeze(1), y))


def test_phi_losses_at_known_margins():
    m, y = torch.tensor([-1.0, 0.0, 0.5, 2.0]), torch.ones(4)
    assert losses.hinge(m, y).tolist() == [2, 1, 0.5, 0]
    assert losses.squared_hinge(m, y).tolist() == [4, 1, 0.25, 0]
    assert losses.ramp(m, y).tolist() == [1, 1, 0.5, 0]
    close(losses.exponential(-m, -y), (-m).exp())


@pytest.mark.parametrize("loss", [f for f in EVERY if f.target is not Target.CLASS], ids=repr)
def test_shapes_never_broadcast(loss):
    prediction, y = draw(loss, 5)
    close(loss(prediction, y), loss(prediction[:, 0], y[:, None]))
    both = loss(prediction.repeat(1, 2), y[:, None].repeat(1, 2))
    close(both, 2 * loss(prediction, y))
    with pytest.raises(ValueError, match="shape"):
        loss(prediction, y[:, None].repeat(1, 5))
    with pytest.raises(ValueError, match="number of rows"):
        loss(prediction, y[:1])


@pytest.mark.parametrize("loss", [losses.hinge, losses.logistic, losses.zero_one], ids=repr)
def test_a_zero_label_raises(loss):
    with pytest.raises(ValueError, match=r"-1 and \+1.*0 in row 1"):
        loss(torch.zeros(2), torch.tensor([1, 0]))


def test_zero_one_reads_labels_and_scores():
    assert losses.zero_one(torch.tensor([3, 0]), torch.tensor([3, 1])).tolist() == [0, 1]
    scores = torch.tensor([0.0, 0.0, 2.0, torch.nan])
    assert losses.zero_one(scores, torch.tensor([-1, 1, 1, -1])).tolist() == [0, 1, 0, 1]
    assert losses.zero_one(torch.eye(3), torch.tensor([0, 2, 2])).tolist() == [0, 1, 0]


@pytest.mark.parametrize(
    "build", [lambda: losses.huber(0), lambda: losses.pinball(1), lambda: losses.huber(math.nan)]
)
def test_bad_settings_raise(build):
    with pytest.raises(ValueError, match=r"delta|quantile"):
        build()
