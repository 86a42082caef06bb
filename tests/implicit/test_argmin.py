import functools

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.func import functional_call

import torch_erm as erm
from tests.helpers import close
from torch_erm import Each, losses, penalties, solvers
from torch_erm.implicit import krylov, optimum


def number(*values):
    return torch.tensor(values, dtype=torch.float64).squeeze()


@pytest.fixture
def argmin(device):
    return functools.partial(erm.argmin, device=device)


@pytest.fixture
def small():
    x = torch.randn(30, 4, dtype=torch.float64)
    return x, x @ number(1.0, -2.0, 0.5, 0.0) + 1 + torch.randn(30).double()


def flat(params):
    return torch.cat([value.flatten() for value in params.values()]).cpu()


def check(function, *inputs):
    """gradcheck along one random direction in each input, which needs few fits."""
    inputs = [value.clone().requires_grad_() for value in inputs]
    assert torch.autograd.gradcheck(
        lambda *own: flat(function(*own)), inputs, fast_mode=True, atol=1e-7, rtol=1e-5
    )


MODELS = {
    "affine": lambda: erm.Affine(4),
    "standardised": lambda: nn.Sequential(erm.Standardize(4), nn.Linear(4, 1)),
    "polynomial": lambda: erm.Polynomial(4, 2),
    "no constant": lambda: erm.Polynomial(4, 2, bias=False),
    "network": lambda: nn.Sequential(
        erm.Standardize(4), nn.Linear(4, 1), nn.Tanh(), nn.Linear(1, 1)
    ),
}


@pytest.mark.parametrize("name", MODELS)
def test_inputs_targets_weights_and_strength(argmin, small, name):
    model = MODELS[name]().double()
    erm.fit(model, losses.squared, small, penalty=penalties.L2(0.2))
    check(
        lambda x, y, w, s: argmin(
            model, losses.squared, (x, y), weights=w, penalty=penalties.L2(s)
        ),
        *small,
        torch.rand(30).double() + 0.5,
        number(0.2),
    )


REGULARISERS = {
    "one per feature": (lambda s: {"penalty": penalties.L2(s)}, (0.1, 0.5, 0.02, 1.0)),
    "lasso": (lambda s: {"penalty": penalties.L1(s)}, (0.2,)),
    "weighted lasso": (lambda s: {"penalty": penalties.L1(s)}, (0.1, 0.05, 2.0, 0.3)),
    "elastic net": (lambda s: {"penalty": penalties.ElasticNet(s[0], s[1])}, (0.2, 0.1)),
    "groups": (lambda s: {"penalty": penalties.GroupLasso(s, [0, 0, 1, 1])}, (0.25,)),
    "ball": (lambda s: {"constraint": penalties.L2Ball(s)}, (0.7,)),
    "l1 ball": (lambda s: {"constraint": penalties.L1Ball(s)}, (0.9,)),
    "simplex": (lambda s: {"constraint": penalties.Simplex(s)}, (0.8,)),
    "box": (lambda s: {"constraint": penalties.Box(s[0], s[1])}, (-0.4, 0.5)),
    "both": (
        lambda s: {"penalty": penalties.L1(s[0]), "constraint": penalties.L2Ball(s[1])},
        (0.1, 0.6),
    ),
    "positive lasso": (
        lambda s: {"penalty": penalties.L1(s), "constraint": penalties.Box(0)},
        (0.05,),
    ),
}


@pytest.mark.parametrize(
    ("name", "loss"),
    [(name, losses.squared) for name in REGULARISERS]
    + [(name, losses.hinge) for name in ("one per feature", "lasso", "ball", "positive lasso")],
    ids=str,
)
def test_penalties_and_constraints(argmin, small, name, loss):
    (x, y), (make, values), model = small, REGULARISERS[name], erm.Affine(4)
    y = (1 - y).sign() if loss is losses.hinge else -y
    weights = torch.rand(30).double() + 0.5
    check(
        lambda x, w, s: argmin(model, loss, (x, y), weights=w, **make(s)),
        x,
        weights,
        number(*values),
    )
    found = argmin(model, loss, (x, y), weights=weights, **make(number(*values)))
    erm.fit(model, loss, (x, y), weights=weights, **make(number(*values)))
    close(found["weight"], model.weight, atol=1e-4)


def test_lasso_on_monomials(argmin, small):
    model = erm.Polynomial(4, 2)
    check(
        lambda x, y, s: argmin(model, losses.squared, (x, y), penalty=penalties.L1(s)),
        *small,
        number(0.2),
    )


class OwnBall:
    convex = True

    def __init__(self, radius):
        self.radius = radius

    def project(self, w):
        return w * (self.radius / w.norm()).clamp(max=1)


class OwnLasso:
    convex = True

    def __init__(self, strength):
        self.strength = strength

    def value(self, w):
        return self.strength * w.abs().sum()

    def prox(self, w, step):
        return w.sign() * (w.abs() - step * self.strength).relu()


@pytest.mark.parametrize(("role", "kind"), [("constraint", OwnBall), ("penalty", OwnLasso)])
def test_own_regularisers(argmin, small, role, kind):
    model = erm.Affine(4)
    check(
        lambda x, y, s: argmin(model, losses.squared, (x, y), **{role: kind(s)}),
        *small,
        number(0.6),
    )


class Scaled(nn.Module):
    def __init__(self, scale):
        super().__init__()
        self.scale = scale

    def forward(self, prediction, target):
        return (self.scale * (prediction - target)).cosh().log()


@pytest.mark.parametrize(
    "make",
    [
        losses.huber,
        losses.pinball,
        lambda s: lambda u, y: (s + (u - y).square()).sqrt(),
        Scaled,
    ],
    ids=["huber", "pinball", "closure", "module"],
)
def test_tensors_of_the_loss(argmin, small, make):
    model, ridge = erm.Affine(4), penalties.L2(0.3)
    check(lambda x, y, s: argmin(model, make(s), (x, y), penalty=ridge), *small, number(0.71))


def test_a_float32_parameter_of_the_loss_gets_its_gradient(argmin, small):
    loss, wide = Scaled(nn.Parameter(torch.tensor(0.5))), number(0.5).requires_grad_()
    for own in (loss, Scaled(wide)):
        flat(argmin(erm.Affine(4), own, small, penalty=penalties.L2(0.1))).sum().backward()
    assert loss.scale.dtype == torch.float32
    close(loss.scale.grad, wide.grad, rtol=1e-6)


def test_a_tensor_that_the_model_holds(argmin, small):
    class Warped(nn.Linear):
        def forward(self, x):
            return super().forward((self.gain * x).tanh())

    def fitted(gain):
        model = Warped(4, 1).double()
        model.gain = gain
        return argmin(model, losses.squared, small)

    check(fitted, number(0.4))


@pytest.mark.parametrize(
    "loss",
    [losses.cross_entropy, lambda u, y: u.logsumexp(1) - u.gather(1, y[:, None])[:, 0]],
    ids=["declared", "own"],
)
@pytest.mark.parametrize("penalty", [penalties.L2, penalties.L1, lambda s: None])
def test_a_common_shift_of_the_scores_is_projected_out(argmin, small, loss, penalty):
    x, y, model = small[0], torch.arange(30) % 3, erm.Affine(4, 3)
    check(lambda x, s: argmin(model, loss, (x, y), penalty=penalty(s)), x, number(0.03))


def test_a_strength_for_each_output_and_feature(argmin, small):
    x, y, model = small[0], torch.arange(30) % 3, erm.Affine(4, 3)
    check(
        lambda s: argmin(model, losses.cross_entropy, (x, y), penalty=penalties.L2(s)),
        torch.full((3, 4), 0.1).double(),
    )


@pytest.mark.parametrize("dense", [2000, 0], ids=["factorised", "matrix-free"])
@pytest.mark.parametrize("penalty", [penalties.L2, lambda s: penalties.ElasticNet(s, s)])
def test_more_features_than_rows(argmin, monkeypatch, dense, penalty):
    monkeypatch.setattr(optimum, "_MOST_DENSE", dense)
    x, y, model = torch.randn(8, 20).double(), torch.randn(8).double(), erm.Affine(20)
    strengths = torch.rand(20).double() / 10 + 0.02
    check(
        lambda x, y, s: argmin(model, losses.squared, (x, y), penalty=penalty(s)), x, y, strengths
    )


def test_a_unit_that_the_penalty_cuts_off_is_projected_out(argmin, small):
    model = nn.Sequential(nn.Linear(4, 2), nn.Tanh(), nn.Linear(2, 1)).double()
    model[0].weight.data[1] = model[2].weight.data[0, 1] = 0
    model[0].bias.data[1] = 5

    def fitted(strength):
        params = argmin(model, losses.squared, small, penalty=penalties.L2(strength))
        return {"scores": functional_call(model, {n: p.cpu() for n, p in params.items()}, small[0])}

    check(fitted, number(0.3))


def test_tied_rows_on_the_margin(argmin):
    x = torch.randn(200, 5).double().round()
    y, model = x[:, 0] - x[:, 1] ** 2 + 0.3 * torch.randn(200) > -1, erm.Affine(5)
    check(lambda s: argmin(model, losses.hinge, (x, y), penalty=penalties.L2(s)), number(0.5))
    check(
        lambda s: argmin(model, losses.hinge, (x * s, y), penalty=penalties.L2(0.01)), number(1.1)
    )
    with pytest.raises(erm.DerivativeError, match="tied rows"):
        argmin(model, losses.hinge, (x.requires_grad_(), y), penalty=penalties.L2(0.01))


def test_each(argmin, small):
    (x, y), model = small, erm.Affine(4)

    def fitted(xs, w, s):
        data, ridge = (Each(xs), y > 1), penalties.L2(Each(s))
        return argmin(model, losses.logistic, data, weights=Each(w), penalty=ridge)

    inputs = torch.stack([x, x.flip(1)]), torch.rand(2, 30).double() + 0.1, number(0.1, 0.3)
    assert fitted(*inputs)["weight"].shape == (2, 1, 4)
    check(fitted, *inputs)


def test_each_with_unequal_lengths(argmin, small):
    model = nn.Sequential(erm.Standardize(4), erm.Affine(4))

    def fitted(x, y, s):
        data = Each([x[:12], x]), Each([y[:12], y])
        return argmin(model, losses.squared, data, penalty=penalties.L1(Each([s, 2 * s])))

    check(fitted, *small, number(0.1))


def test_a_strength_of_zero_has_a_derivative(argmin, small):
    (x, y), strength = small, number(0.0).requires_grad_()
    found = argmin(erm.Affine(4, bias=False), losses.squared, small, penalty=penalties.L2(strength))
    found["weight"].sum().backward()
    inverse = torch.linalg.inv(x.T @ x)
    close(strength.grad, -15 * (inverse @ inverse @ x.T @ y).sum())


def test_a_penalty_follows_updates_of_its_tensor(argmin, small):
    strength, model = number(1.0).requires_grad_(), erm.Affine(4)
    kept = penalties.L2(strength)
    with torch.no_grad():
        strength /= 10
    found, expected = (
        argmin(model, losses.squared, small, penalty=p) for p in (kept, penalties.L2(0.1))
    )
    close(flat(found), flat(expected))


def test_the_module_is_only_read_and_its_predictions_are_reproduced(argmin, small):
    x, y = small[0].float() * 50 + 2000, small[1].float()
    model = nn.Sequential(erm.Standardize(4), nn.Linear(4, 1))
    before = flat(model.state_dict())
    params = argmin(model, losses.squared, (x, y), penalty=penalties.L2(0.1))
    assert torch.equal(flat(model.state_dict()), before)
    assert not any(value.requires_grad for value in params.values())
    found = functional_call(model, {n: v.cpu() for n, v in params.items()}, (x,))
    erm.fit(model, losses.squared, (x, y), penalty=penalties.L2(0.1))
    close(found, model(x), atol=1e-5)


def test_scales_and_offsets_of_columns_do_not_matter(argmin, small):
    (x, y), slopes = small, []
    for own in (x, x * number(1e-6, 1.0, 1e9, 1e3) + number(0.0, 0.0, 0.0, 1.7e9)):
        weights = torch.ones(30).double().requires_grad_()
        params = argmin(erm.Affine(4), losses.logistic, (own, y > 1), weights=weights)
        (params["weight"].cpu() @ own[0] + params["bias"].cpu()).backward()
        slopes.append(weights.grad)
    close(*slopes, atol=1e-6)


def test_any_solver_gives_the_same_derivative(argmin, small):
    slopes = []
    for solver in (None, solvers.LBFGS()):
        strength = number(0.1).requires_grad_()
        ridge, data = penalties.L2(strength), (small[0], small[1] > 1)
        flat(
            argmin(erm.Affine(4), losses.logistic, data, penalty=ridge, solver=solver)
        ).sum().backward()
        slopes.append(strength.grad)
    close(*slopes, rtol=1e-6)


@pytest.mark.filterwarnings("ignore:.*torch.jit.script.*")
def test_forward_mode(argmin, small):
    def fitted(y):
        return flat(argmin(erm.Affine(4), losses.squared, (small[0], y)))

    tangent = torch.randn(30).double()
    with forward_ad.dual_level():
        found = forward_ad.unpack_dual(fitted(forward_ad.make_dual(small[1], tangent))).tangent
    close(found, fitted(tangent))


def test_second_derivatives_are_refused(argmin, small):
    strength = number(0.1).requires_grad_()
    params = argmin(erm.Affine(4), losses.squared, small, penalty=penalties.L2(strength))
    (slope,) = torch.autograd.grad(flat(params).sum(), strength, create_graph=True)
    with pytest.raises(erm.DerivativeError, match="first derivatives only"):
        torch.autograd.grad(slope, strength)


def test_an_unconverged_fit_is_refused(argmin, small):
    x, y = small
    with pytest.raises(erm.DerivativeError, match=r"BUDGET.*max_steps"):
        argmin(erm.Affine(4), losses.logistic, (x, y > 1), max_steps=1)
    with pytest.raises(erm.DerivativeError, match=r"fit 1.*NO_MINIMISER.*penalty"):
        argmin(erm.Affine(4), losses.logistic, (x, x[:, 0] > 0), penalty=penalties.L2(Each([1, 0])))


@pytest.mark.parametrize("dense", [2000, 0], ids=["factorised", "matrix-free"])
def test_singular_and_indefinite_hessians_are_refused(argmin, small, monkeypatch, dense):
    monkeypatch.setattr(optimum, "_MOST_DENSE", dense)
    x, y = small
    with pytest.raises(erm.DerivativeError, match=r"singular.*penalty"):
        argmin(erm.Affine(8), losses.squared, (x.repeat(1, 2), y))
    product = nn.Sequential(nn.Linear(4, 1, bias=False), nn.Linear(1, 1, bias=False))
    zeros = {name: 0 * value for name, value in product.state_dict().items()}
    with pytest.raises(erm.DerivativeError, match="indefinite"):
        argmin(product, losses.squared, small, init=zeros, penalty=penalties.L2(1e-3))


def test_a_linear_solve_that_does_not_converge_is_refused(argmin, monkeypatch):
    monkeypatch.setattr(optimum, "_MOST_DENSE", 0)
    monkeypatch.setattr(krylov, "MOST_STEPS", 2)
    data = torch.randn(8, 20).double(), torch.randn(8).double()
    with pytest.raises(erm.DerivativeError, match="linear solve did not converge"):
        argmin(erm.Affine(20), losses.squared, data, penalty=penalties.L2(0.1))


class OnceOnly(torch.autograd.Function):
    @staticmethod
    def forward(ctx, error):
        ctx.save_for_backward(error)
        return error.square()

    @staticmethod
    def backward(ctx, slope):
        return 2 * slope * ctx.saved_tensors[0].detach()


@pytest.mark.parametrize(
    "loss",
    [lambda u, y: OnceOnly.apply(u - y), lambda u, y: (1 - u * y).relu(), losses.ramp],
    ids=["once differentiable", "undeclared kink", "ramp"],
)
def test_a_loss_with_no_usable_derivative_is_refused(argmin, small, loss):
    data = small[0], (small[1] - 1).sign()
    with pytest.raises(erm.DerivativeError, match=r"derivative|kink"):
        argmin(erm.Affine(4), loss, data, penalty=penalties.L2(0.1))


def test_dropout_and_labels_with_a_graph_are_refused(argmin, small):
    x, y = small
    with pytest.raises(erm.DerivativeError, match="dropout"):
        argmin(nn.Sequential(nn.Dropout(), nn.Linear(4, 1)), losses.squared, small)
    with pytest.raises(erm.DerivativeError, match="class labels"):
        argmin(erm.Affine(4), losses.logistic, (x, (y - 1).sign().requires_grad_()))
