"""Modules of every kind, with inputs and outputs of every kind."""

import pytest
import torch
from torch import nn

import torch_erm as erm
from tests.helpers import close, weights_of
from torch_erm import Each, Status, losses, penalties, solvers


class TwoInputs(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.line = nn.Embedding(5, 1), nn.Linear(2, 1, bias=False)

    def forward(self, numbers, kinds):
        return self.line(numbers) + self.table(kinds)


class OneArgument(TwoInputs):
    def forward(self, batch):
        return super().forward(*(batch.values() if isinstance(batch, dict) else batch))


@pytest.fixture
def mixed():
    numbers, kinds = torch.randn(90, 2).double(), torch.arange(90) % 5
    y = numbers.sum(1) + kinds + torch.randn(90)
    design = torch.cat([numbers, nn.functional.one_hot(kinds)], 1)
    return numbers, kinds, y, design @ torch.linalg.lstsq(design, y).solution


@pytest.mark.parametrize("kind", [TwoInputs, OneArgument])
@pytest.mark.parametrize("named", [False, True])
def test_tuple_and_dict_inputs_reach_the_least_squares_fit(fit, mixed, kind, named):
    numbers, kinds, y, best = mixed

    def rows(some):
        parts = {"numbers": numbers[some].numpy(), "kinds": kinds[some]}
        return parts if named else tuple(parts.values())

    model = kind().double()
    result = fit(model, losses.squared, (rows(slice(None)), y), test=(rows(slice(9)), y[:9]))
    close(result.predict(rows(slice(5, 20))), best[5:20], 1e-6)
    close(result.test_risk, (best - y)[:9].square().mean(), 1e-6)
    close(erm.empirical_risk(model, losses.squared, (rows(slice(None)), y)), result.train_risk)
    assert not result.model._forward_pre_hooks


def test_each_fit_may_have_its_own_tuple(fit, fit_many, mixed):
    numbers, kinds, y, _ = mixed
    parts, model = [slice(40), slice(40, None)], TwoInputs().double()
    xs = [(numbers[some], kinds[some]) for some in parts]
    fits = fit_many(model, losses.squared, (Each(xs), Each([y[some] for some in parts])))
    close(fits.train_risk[1], fit(model, losses.squared, (xs[1], y[40:])).train_risk, 1e-8)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda a, b: {"numbers": a, "kinds": b[1:]}, r"x\['kinds'\] has 89 rows"),
        (lambda a, b: (a / (b != 3)[:, None], b), r"x\[0\] has an infinite value in row 3"),
        (lambda a, b: {"numbers": a, "sorts": b}, "model failed on x, a dict"),
    ],
)
def test_bad_parts_are_named(fit, mixed, change, message):
    with pytest.raises(ValueError, match=message):
        fit(TwoInputs(), losses.squared, (change(*mixed[:2]), mixed[2]))


class TwoHeads(nn.Module):
    def __init__(self):
        super().__init__()
        self.value, self.label = nn.Linear(4, 1), nn.Linear(4, 2)

    def forward(self, x):
        return {"value": self.value(x), "label": self.label(x)}


def test_several_outputs_and_targets_match_separate_fits(fit, line):
    x, y = line
    labels, penalty = (y + 2 * torch.randn(120) > 3).long(), penalties.L2(0.1)

    def both(outputs, targets):
        return (outputs["value"] - targets[0]) ** 2 + losses.cross_entropy(
            outputs["label"], targets[1]
        )

    result = fit(TwoHeads().double(), both, (x, (y, labels)), penalty=penalty)
    first = fit(erm.Affine(4), losses.squared, line, penalty=penalty)
    second = fit(erm.Affine(4, 2), losses.cross_entropy, (x, labels), penalty=penalty)
    close(result.objective, first.objective + second.objective)
    close(result.predict(x)["value"], first.predict(x), 1e-5)
    with pytest.raises(ValueError, match="returns 2 tensors"):
        fit(TwoHeads(), losses.squared, line)


class Sequences(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.embed, self.head = nn.Embedding(6, 16), nn.Linear(16, 6)
        self.head.weight = self.embed.weight
        self.body = {
            "recurrent": lambda: nn.GRU(16, 16, batch_first=True),
            "attention": lambda: nn.TransformerEncoderLayer(16, 2, 16, batch_first=True),
            "convolution": lambda: nn.Sequential(nn.Conv1d(5, 5, 3, padding=1), nn.BatchNorm1d(5)),
        }[kind]()

    def forward(self, tokens):
        hidden = self.body(self.embed(tokens))
        return self.head((hidden[0] if isinstance(hidden, tuple) else hidden)[:, -1])


@pytest.mark.parametrize("kind", ["recurrent", "attention", "convolution"])
def test_defaults_train_sequence_models_with_tied_weights(fit, kind):
    tokens, model = torch.randint(6, (900, 5)), Sequences(kind)
    labels = tokens[:, -1] if kind == "attention" else tokens[:, -2]
    train, test = (tokens[:600], labels[:600]), (tokens[600:], labels[600:])
    result = fit(
        model, losses.cross_entropy, train, test=test, metrics=[losses.zero_one], max_steps=12
    )
    assert result.test_metrics["zero_one"] < 0.03
    assert model.head.weight is model.embed.weight


def test_the_default_finds_a_rate_for_large_targets(fit):
    x = torch.randn(400, 3)
    y = 1000 * x[:, 0] + 5000
    model = nn.Sequential(nn.Linear(3, 64), nn.ReLU(), nn.Dropout(0.05), nn.Linear(64, 1))
    assert fit(model, losses.squared, (x, y), max_steps=40).train_risk < 0.05 * y.var()


def test_a_frozen_backbone_on_named_inputs_leaves_a_convex_problem(fit, mixed):
    class Headed(nn.Module):
        def __init__(self):
            super().__init__()
            self.backbone, self.head = TwoInputs().requires_grad_(False), nn.Linear(1, 1)

        def forward(self, **inputs):
            return self.head(self.backbone(**inputs).tanh())

    model = Headed()
    before = weights_of(model.backbone)
    result = fit(model, losses.squared, ({"numbers": mixed[0], "kinds": mixed[1]}, mixed[2]))
    assert (result.status, result.solver) == (Status.OPTIMAL, "LeastSquares")
    close(weights_of(model.backbone), before)


def test_curves_of_a_heavy_model_end_at_the_risk_on_all_rows(fit):
    x = torch.randn(3000, 400)
    model = nn.Sequential(nn.Linear(400, 300), nn.Tanh(), nn.Linear(300, 1))
    solver = solvers.FirstOrder(lr=1e-3, epochs=2, batch_size=500)
    start = erm.empirical_risk(model, losses.squared, (x, x[:, 0]))
    result = fit(model, losses.squared, (x, x[:, 0]), solver=solver)
    close(result.train_risk, erm.empirical_risk(model, losses.squared, (x, x[:, 0])), 1e-5)
    close(result.history["train_risk"][0], start, 0.15)
