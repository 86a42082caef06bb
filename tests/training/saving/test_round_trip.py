import math
from collections import OrderedDict
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import torch_erm as erm
from torch_erm import hypotheses, losses, penalties, solvers
from torch_erm.training.saving.layers import LAYERS

BRIEF = solvers.FirstOrder(torch.optim.SGD, lr=1e-3, epochs=2)


@pytest.fixture
def again(tmp_path, device):
    def save_and_load(result, *model, **options):
        result.save(tmp_path / "result.safetensors")
        return erm.load(tmp_path / "result.safetensors", *model, device=device, **options)

    return save_and_load


def assert_same(loaded, result, x):
    assert repr(loaded) == repr(result)
    assert repr(loaded.model) == repr(result.model)
    assert loaded.history == result.history
    assert loaded.gap_interval == result.gap_interval
    assert not loaded.model.training
    torch.testing.assert_close(loaded.model.state_dict(), result.model.state_dict(), rtol=0, atol=0)
    torch.testing.assert_close(loaded.predict(x), result.predict(x), rtol=0, atol=0)
    own, other = (
        {n: p.requires_grad for n, p in r.model.named_parameters()} for r in (loaded, result)
    )
    assert own == other


BUILT_IN = {
    "affine": lambda x: erm.Affine(4, bias=False),
    "polynomial": lambda x: erm.Polynomial(4, 2),
    "constant": lambda x: erm.Polynomial(4, 0),
    "net": lambda x: erm.ReLUNet(4, 3, 2, 1, bias=False),
    "rbf": lambda x: erm.RBFMachine(x[:20].repeat(2, 1), gamma=0.3),
    "kernel": lambda x: erm.PolynomialKernelMachine(x, 2, 0.5, 2.0, bias=False),
    "fourier": lambda x: erm.RandomFourierMachine(4, 9, 0.2, seed=5),
    "nested": lambda x: nn.Sequential(
        OrderedDict(
            prepare=nn.Sequential(erm.Standardize(4), erm.PolynomialFeatures(4, 2)),
            head=nn.Linear(14, 1),
        )
    ),
    "in place": lambda x: nn.Sequential(nn.ReLU(inplace=True), nn.Linear(4, 1)),
}


@pytest.mark.parametrize("name", BUILT_IN)
def test_built_in_classes_need_no_model(name, fit, line, again):
    x, y = line
    solver = BRIEF if name == "net" else None
    result = fit(BUILT_IN[name](x), losses.squared, line, test=(x[:9], y[:9]), solver=solver)
    before, state = x.clone(), torch.get_rng_state()
    loaded = again(result)
    assert torch.equal(state, torch.get_rng_state())
    assert_same(loaded, result, x)
    assert_same(again(loaded), result, x)
    assert torch.equal(x, before)
    assert (loaded.call.data, loaded.call.test) == (None, None)


def test_every_public_class_is_in_the_table():
    public = {getattr(hypotheses, name) for name in hypotheses.__all__}
    concrete = {c for c in public if not any(c in other.__bases__ for other in public)}
    hold_code = {hypotheses.ConvexHull, hypotheses.FiniteClass}
    assert concrete - hold_code <= {layer.cls for layer in LAYERS.values()}


@pytest.mark.parametrize(
    ("model", "columns"),
    [
        (erm.Thresholds(), 1),
        (erm.Intervals(signed=True), 1),
        (erm.Stumps(4), 4),
        (erm.Rectangles(2), 2),
    ],
)
def test_classes_of_regions(model, columns, fit, signs, again):
    x, y = signs[0][:12, :columns], signs[1][:12]
    result = fit(model, losses.zero_one, (x, y), test=(x, y))
    assert result.test_interval.kind == "unbiased"
    assert_same(again(result), result, signs[0][:, :columns])


def test_a_finite_class_is_given_its_functions_again(fit, signs, again):
    rules = [lambda x: x[:, 3], lambda x: -x[:, 1]]
    result = fit(erm.FiniteClass(rules), losses.zero_one, signs)
    assert_same(again(result, erm.FiniteClass(rules)), result, signs[0])


def test_torch_layers_keep_their_settings(fit, again):
    x, y = torch.randint(9, (12, 6)), torch.randint(3, (12,))
    model = nn.Sequential(
        nn.Embedding(9, 16, padding_idx=0),
        nn.LayerNorm(16, eps=0.1, bias=False),
        nn.Conv1d(6, 4, 3, padding="same", groups=2, padding_mode="circular"),
        nn.GELU("tanh"),
        nn.Unflatten(2, (4, 4)),
        nn.ConvTranspose2d(4, 4, 2, stride=2, output_padding=1),
        nn.BatchNorm2d(4, momentum=None),
        nn.GroupNorm(2, 4),
        nn.MaxPool2d(2, ceil_mode=True),
        nn.AvgPool2d(2, 1, divisor_override=3),
        nn.AdaptiveAvgPool2d((None, 2)),
        nn.PReLU(4),
        nn.Dropout2d(0.3),
        nn.Flatten(),
        nn.RMSNorm(32),
        nn.Hardtanh(-0.5, 2),
        nn.Linear(32, 3),
    )
    result = fit(model, losses.cross_entropy, (x, y), solver=BRIEF)
    assert_same(again(result), result, x)


class Own(nn.Module):
    def __init__(self, width=4):
        super().__init__()
        self.recurrent = nn.GRU(1, width, batch_first=True)
        self.first, self.second = nn.Linear(width, width), nn.Linear(width, width)
        self.second.weight = self.first.weight
        self.register_buffer("mix", torch.randn(width), persistent=False)
        self.scale = float(torch.rand(()))

    def get_extra_state(self):
        return {"scale": self.scale}

    def set_extra_state(self, state):
        self.scale = state["scale"]

    def forward(self, x):
        hidden = self.recurrent(x[..., None])[0][:, -1]
        return self.scale * self.second(self.first(hidden).tanh()) @ self.mix


def test_a_users_module_is_filled_and_copied(fit, line, again):
    trained, blank = Own().double(), Own()
    trained.first.bias.requires_grad_(False)
    result = fit(trained, losses.squared, line, solver=BRIEF)
    with pytest.raises(ValueError, match=r"holds a Own .* model="):
        again(result)
    loaded = again(result, blank)
    torch.testing.assert_close(blank(line[0]), trained(line[0]), rtol=0, atol=0)
    assert loaded.model.first.weight is loaded.model.second.weight
    assert not loaded.model.first.bias.requires_grad
    for parameter in blank.parameters():
        parameter.detach().zero_()
    torch.testing.assert_close(loaded.predict(line[0]), result.predict(line[0]), rtol=0, atol=0)


def test_another_architecture_is_refused_and_left_alone(fit, line, again):
    result = fit(
        nn.Sequential(*(nn.Linear(4, n) for n in (4, 4, 1))), losses.squared, line, solver=BRIEF
    )
    tied = nn.Sequential(*(nn.Linear(4, n) for n in (4, 4, 1)))
    tied[1].weight = tied[0].weight
    for model, reason in [
        (nn.Sequential(*(nn.Linear(4, n) for n in (4, 4, 2))), r"2.weight has shape \(2, 4\)"),
        (nn.Sequential(nn.Linear(4, 4)), "the model lacks the file's 1.bias"),
        (erm.Affine(4), "the file lacks the model's bias, weight"),
        (tied, "ties 1.weight to 0.weight"),
    ]:
        before = [p.clone() for p in model.parameters()]
        with pytest.raises(ValueError, match=reason):
            again(result, model)
        assert all(map(torch.equal, before, model.parameters()))


def test_other_settings_are_refused(fit, line, again):
    result = fit(erm.RandomFourierMachine(4, 5, gamma=1), losses.squared, line)
    with pytest.raises(ValueError, match="settings differ"):
        again(result, erm.RandomFourierMachine(4, 5, gamma=2))


def test_tied_and_frozen_layers_are_rebuilt(fit, line, again, tmp_path):
    twice, other, frozen = nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 4).requires_grad_(False)
    other.weight = twice.weight
    model = nn.Sequential(frozen, twice, nn.Tanh(), twice, other, nn.Linear(4, 1))
    result = fit(model, losses.squared, line, solver=BRIEF)
    loaded = again(result)
    assert_same(loaded, result, line[0])
    assert loaded.model[1].weight is loaded.model[3].weight is loaded.model[4].weight
    assert (
        load_file(tmp_path / "result.safetensors").keys() == dict(model.named_parameters()).keys()
    )


class Doubled(erm.Affine):
    def forward(self, x):
        return 2 * super().forward(x)


def hooked():
    model = erm.Affine(4)
    model.register_forward_hook(lambda module, x, output: output + 1)
    return model


def altered():
    model = erm.ReLUNet(4, 3, 1)
    model.layers[0] = nn.Sequential(nn.Linear(4, 3), nn.Tanh())
    return model


@pytest.mark.parametrize("make", [lambda: Doubled(4), hooked, altered])
def test_a_changed_built_in_class_is_not_mistaken_for_it(make, fit, line, again):
    result = fit(make(), losses.squared, line, solver=BRIEF)
    with pytest.raises(ValueError, match="model="):
        again(result)
    assert_same(again(result, make()), result, line[0])


@pytest.mark.parametrize(
    "classes",
    [
        ["nö", "=yes"],
        [b"\xff", b"a"],
        [True, False],
        np.uint8([7, 3]),
        np.float32([0.1, 2]),
        [2**62, -1],
    ],
)
def test_labels_and_columns_keep_their_coding(classes, fit, signs, again):
    x, y = (
        pd.DataFrame(signs[0].numpy(), columns=list("abcd")),
        np.array(classes)[(signs[1] > 0).long()],
    )
    result = fit(erm.Affine(4), losses.logistic, (x, y), classes=classes)
    found, expected = again(result).predict(x[list("dcba")]), result.predict(x)
    assert (found.dtype, found.tolist()) == (expected.dtype, expected.tolist())


@pytest.mark.parametrize(
    ("loss", "argument", "part"),
    [
        (losses.huber(0.3), "penalty", penalties.L2(np.float32(0.1))),
        (losses.pinball(0.1), "penalty", penalties.L1(0.1, on="weight")),
        (losses.pinball(torch.tensor(0.3)), "penalty", penalties.L2(torch.arange(4) / 9)),
        (nn.MSELoss(), "penalty", penalties.ElasticNet(0.1, 0.2)),
        (losses.squared, "penalty", penalties.GroupLasso(0.1, [range(2), [3]])),
        (losses.squared, "constraint", penalties.Box(torch.arange(4) - 9)),
        (losses.squared, "constraint", penalties.Simplex(2)),
        (losses.squared, "constraint", penalties.L1Ball(0.5)),
        (losses.squared, "constraint", penalties.L2Ball(0.5)),
    ],
)
def test_the_objective_comes_back(loss, argument, part, fit, line, again):
    result = fit(erm.Affine(4), loss, line, **{argument: part})
    call = again(result).call
    refit = fit(erm.Affine(4), call.loss, line, penalty=call.penalty, constraint=call.constraint)
    assert refit.objective == pytest.approx(result.objective, rel=1e-7)


class Positive:
    convex = True

    def project(self, w):
        return w.clamp(min=0)


def test_a_users_code_is_never_silently_dropped(fit, line, again):
    def squared(prediction, y):
        return 3 * (prediction - y) ** 2

    result = fit(erm.Affine(4), squared, line, constraint=Positive(), max_steps=3)
    call = again(again(result)).call
    assert call.loss is None
    with pytest.raises(ValueError, match=r"constraint, Positive, .* constraint="):
        fit(erm.Affine(4), squared, line, constraint=call.constraint)
    call = again(result, loss=squared, constraint=Positive()).call
    assert call.loss is squared
    assert call.constraint.project(-torch.ones(2)).tolist() == [0, 0]


def test_one_of_many_fits_and_a_history_with_nan(fit_many, line, again):
    result = fit_many(erm.Affine(4), losses.squared, line, penalty=penalties.L2(erm.Each([1, 2])))[
        1
    ]
    record = result._records[0]._replace(objective=math.inf, residual=math.nan)
    loaded = again(replace(result, _records=[record]))
    assert loaded.objective == math.inf
    assert math.isnan(loaded.residual)
    assert (float(loaded.call.penalty.strength), loaded.call.among) == (2, 2)


def test_extra_is_kept_until_it_is_replaced(fit, line, again, tmp_path):
    result, path = fit(erm.Affine(4), losses.squared, line), tmp_path / "extra"
    assert result.extra is None
    result.save(path, extra={"means": np.ones(2), "name": "é"})
    with pytest.raises(TypeError, match="extra must be JSON"):
        result.save(path, extra=object())
    assert again(erm.load(path)).extra == {"means": [1, 1], "name": "é"}
    erm.load(path).save(path, extra=[])
    assert erm.load(path).extra == []


def test_weights_are_not_saved_but_neither_forgotten(fit, line, again):
    call = again(again(fit(erm.Affine(4), losses.squared, line, weights=torch.rand(120)))).call
    assert call.test_weights is None
    with pytest.raises(TypeError, match="fitted with weights="):
        fit(erm.Affine(4), losses.squared, line, weights=call.weights)


class TwoWays(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Bilinear(1, 3, 2)

    def forward(self, left, right):
        return self.layer(left, right).unbind(1)


def test_dict_inputs_and_several_outputs(fit, line, again):
    def loss(outputs, y):
        return (outputs[0] - y) ** 2 + outputs[1] ** 2

    x, y = {"left": line[0][:, :1], "right": line[0][:, 1:]}, line[1]
    result = fit(TwoWays(), loss, (x, y), test=(x, y), solver=BRIEF)
    assert result.test_interval.low < result.test_risk
    assert_same(again(result, TwoWays()), result, x)
