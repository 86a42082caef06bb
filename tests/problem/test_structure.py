import pytest
import torch
from torch import nn

import torch_erm as erm
from tests.helpers import close
from torch_erm import Status, losses, penalties
from torch_erm.problem.build import build_problem
from torch_erm.problem.structure import find_structure
from torch_erm.training.options import Options
from torch_erm.training.task import prepare


class Wrapped(nn.Module):
    def __init__(self, forward, *layers):
        super().__init__()
        self.function, self.layers = forward, nn.ModuleList(layers)

    def forward(self, x):
        return self.function(x, *self.layers)


@pytest.mark.parametrize(
    "build",
    [
        lambda: nn.Linear(4, 1),
        lambda: nn.Sequential(nn.Linear(4, 9).requires_grad_(False), nn.Tanh(), nn.Linear(9, 1)),
        lambda: nn.Sequential(erm.Standardize(4), nn.Linear(4, 1), nn.Flatten(0)),
        lambda: Wrapped(
            lambda x, head: head(torch.cat([x, x.sin()], 1)).squeeze(), nn.Linear(8, 1)
        ),
        lambda: Wrapped(lambda x, head: head(x)[:, 0], nn.Linear(4, 1)),
        lambda: erm.ReLUNet(4, 1),
    ],
)
def test_a_linear_head_gets_the_convex_solvers(fit, line, build):
    model = build()
    result = fit(model, losses.squared, line)
    assert (result.solver, result.status) == ("LeastSquares", Status.OPTIMAL)
    trainable = [p for p in model.parameters() if p.requires_grad]
    slopes = torch.autograd.grad(erm.empirical_risk(model, losses.squared, line), trainable)
    assert max(slope.abs().max() for slope in slopes) < 1e-10


@pytest.mark.parametrize(
    ("forward", "widths"),
    [
        (lambda x, a: a(x).clamp(max=1e3), [(4, 1)]),
        (lambda x, a: a(x).mul_(2), [(4, 1)]),
        (lambda x, a: a(x) + a(x.square()), [(4, 1)]),
        (lambda x, a: a(x) + x[:, :1], [(4, 1)]),
        (lambda x, a: 2 * a(x) if a.bias.item() < 99 else a(x), [(4, 1)]),
        (lambda x, a: (out := a(x)) - out.mean() + a.bias, [(4, 1)]),
        (lambda x, a: a(x.float()).exp(), [(4, 1)]),
        (lambda x, a, b: b(a(x)), [(4, 2), (2, 1)]),
    ],
)
@pytest.mark.parametrize("restarts", [1, 3])
def test_any_other_module_reaches_a_stationary_point(fit, line, forward, widths, restarts):
    model = Wrapped(forward, *(nn.Linear(*shape) for shape in widths))
    result = fit(model, losses.squared, line, restarts=restarts)
    risk = erm.empirical_risk(model, losses.squared, line)
    close(result.train_risk, risk, 1e-5)
    slopes = torch.autograd.grad(risk, list(model.parameters()))
    assert max(slope.abs().max() for slope in slopes) < 1e-2
    assert result.converged


@pytest.mark.parametrize("on", [None, ["layers.0.bias", "layers.2"]])
@pytest.mark.parametrize("loss", [losses.squared, losses.cross_entropy], ids=repr)
def test_the_layer_chain_agrees_with_autograd(line, on, loss):
    """The same net, once recognised and once hidden behind a product with 1."""
    x, layers = line[0], [nn.Linear(4, 5), nn.Linear(5, 3, bias=False), nn.Linear(3, 2)]
    y = x[:, :2] * 10 + 5 if loss is losses.squared else x[:, 0] > 0
    found = []
    for finish in (lambda out: out, lambda out: out * 1):
        model = Wrapped(lambda x, a, b, c, f=finish: f(c(b(a(x).relu()).relu())), *layers).double()
        found.append(evaluate(model, loss, (x + 2, y), penalties.L2(0.3, on=on)))
    (chain, jacobian), (plain, _) = found
    close(chain.objective, plain.objective)
    close(chain.gradient, plain.gradient @ jacobian)
    close(chain.curvature[0], jacobian.T @ plain.curvature[0] @ jacobian)


@pytest.mark.parametrize(
    "activation",
    [
        nn.Tanh(),
        nn.Sigmoid(),
        nn.SiLU(inplace=True),
        nn.GELU(),
        nn.GELU("tanh"),
        nn.LeakyReLU(0.3),
        nn.LeakyReLU(0.2, inplace=True),
        nn.ELU(0.7, inplace=True),
        nn.SELU(),
    ],
    ids=repr,
)
def test_other_activations_agree_with_autograd(line, activation):
    layers = nn.Linear(4, 5), activation, nn.Linear(5, 3), nn.ReLU(), nn.Linear(3, 2)
    net, data = nn.Sequential(*layers).double(), (line[0] + 2, line[0][:, :2])
    assert len(find_structure(net, data[0]).activations) == 2
    chain, jacobian = evaluate(net, losses.squared, data, None)
    plain, _ = evaluate(Wrapped(lambda x, net: net(x) * 1, net), losses.squared, data, None)
    close(chain.objective, plain.objective)
    close(chain.gradient, plain.gradient @ jacobian)
    close(chain.curvature[0], jacobian.T @ plain.curvature[0] @ jacobian)


def evaluate(model, loss, data, penalty):
    """The evaluation at the module's weights, and the Jacobian of those in its coordinates."""
    with torch.no_grad():
        statement = prepare(
            model, loss, Options(data, penalty=penalty), torch.device("cpu")
        ).statement
        problem, layout = build_problem(statement, False, 1), statement.layout
        point = problem.model.encode(layout.read(model))
        at = problem.evaluate(point, curvature=True)
        close(problem.evaluate(point).gradient, at.gradient)
    decode = lambda p: layout.flatten(problem.model.decode(p[None]), p.dtype)[0]  # noqa: E731
    return at, torch.autograd.functional.jacobian(decode, point[0])


def test_embeddings_keep_integer_inputs(fit):
    index, y = torch.arange(30) % 3, torch.randn(30)
    model = nn.Embedding(3, 1)
    fit(model, losses.squared, (index, y))
    close(model.weight[:, 0], y.view(10, 3).mean(0), 1e-5)


def test_a_convolution_on_images(fit):
    x, teacher, model = torch.randn(20, 1, 6, 6), nn.Conv2d(1, 2, 3), nn.Conv2d(1, 2, 3)
    result = fit(model, losses.squared, (x, teacher(x)))
    close(model.weight, teacher.weight, 0, 1e-5)
    assert result.predict(x).shape == (20, 2, 4, 4)
