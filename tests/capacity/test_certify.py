import math

import numpy as np
import pytest
import scipy.sparse
import torch
from scipy import stats
from torch import nn
from torch.utils.data import DataLoader, StackDataset, TensorDataset

import torch_erm as erm
from tests import reference
from tests.capacity.helpers import OpaqueLinear
from torch_erm import Each, losses
from torch_erm.capacity import bounds
from torch_erm.capacity.leaks import copied_rows, fingerprints
from torch_erm.penalties import L2

SOURCE = erm.data.GaussianClasses([1.5, 0.5])
RIDGE = L2(1e-2)


@pytest.fixture
def train():
    return SOURCE.sample(400)


@pytest.fixture
def test():
    return SOURCE.sample(100)


def applying(certificate):
    return {row.name for row in certificate if row.applies}


def test_hold_out_and_the_sharing_of_delta(fit):
    x = torch.rand(300)
    y = x > 0.5
    y[200:205] ^= True
    rules = erm.FiniteClass([lambda x, a=a: x > a / 10 for a in range(10)])
    result = fit(rules, losses.zero_one, (x[:200], y[:200]), test=(x[200:], y[200:]))
    found = erm.certify(result)
    assert applying(found) == {"hold-out", "finite class", "Rademacher"}
    assert found["hold-out"].value == pytest.approx(0.10225338, abs=1e-8)
    assert found["hold-out"].joint == pytest.approx(stats.beta.ppf(1 - 0.05 / 3, 6, 95))
    assert found.value == found.best.joint == pytest.approx(1 - (0.05 / 3 / 10) ** (1 / 200))
    assert found.estimate.kind == "upper"
    assert found.to_frame()["status"].tolist() == [row.status for row in found]


@pytest.mark.parametrize(("errors", "n", "vc"), [(0, 20, 1), (7, 90, 2), (5, 5, 1)])
def test_the_growth_bound_inverts_the_hypergeometric_tail(errors, n, vc):
    def log_growth(size):
        return math.log(sum(math.comb(size, i) for i in range(vc + 1)))

    tails = stats.hypergeom.cdf(errors, 9 * n, errors + np.arange(8 * n + 1), n)
    plausible = (tails > 0.025 / math.exp(log_growth(9 * n))).sum()
    assert bounds.growth_risk(errors, n, log_growth) == min(plausible / (8 * n), 1)


@pytest.mark.parametrize(("n", "noise"), [(3, 0.0), (30, 0.45), (300, 0.1)])
def test_no_bound_fails_often_even_at_a_large_delta(n, noise):
    x = torch.rand(25, n).double()
    y = (x > 0.3) ^ (torch.rand(25, n) < noise)
    fits = erm.fit_many(erm.Thresholds(), losses.zero_one, (Each(x), Each(y)))
    risks = noise + (1 - 2 * noise) * (fits.params["threshold"].clamp(0, 1) - 0.3).abs()
    values = [erm.certify(fits[i], 0.5, candidates=1).value for i in range(25)]
    assert (torch.tensor(values) < risks).sum() <= 2


def test_the_margin_bound_pays_for_its_norm(train):
    result = erm.fit(erm.Affine(2, bias=False), losses.hinge, train, penalty=RIDGE)
    (x, y), weight = train, result.model.weight.detach()[0]
    margins = y * (x @ weight) / weight.norm()
    # The same bound for a width that was known in advance.
    unpaid = min(
        (1 - margins / width).clamp(0, 1).mean() + 2 * x.norm() / 400 / width
        for width in torch.logspace(-1, 1, 200)
    ) + math.sqrt(2 * math.log(20) / 400)
    assert unpaid + 0.02 < erm.certify(result)["margin"].value < unpaid + 0.1


def test_margin_bounds_do_not_depend_on_the_polynomial_basis(train):
    expanded = nn.Sequential(erm.PolynomialFeatures(2, 2), nn.Linear(5, 1))
    one, other = (
        erm.certify(erm.fit(model, losses.logistic, train, penalty=RIDGE))
        for model in (erm.Polynomial(2, 2), expanded)
    )
    for name in ("VC", "margin"):
        assert one[name].value == pytest.approx(other[name].value, rel=1e-5)


class Centring(nn.Module):
    def forward(self, x):
        return x - x.mean(0)


@pytest.mark.parametrize(
    ("build", "expected"),
    [
        (lambda x: erm.Affine(2), {"VC", "margin"}),
        (lambda x: erm.ReLUNet(2, 3, 2, 1), {"VC", "margin"}),
        (lambda x: erm.RandomFourierMachine(2, 8), {"VC", "margin"}),
        (lambda x: nn.Sequential(erm.Standardize(2), erm.Affine(2)), {"VC"}),
        (lambda x: nn.Sequential(erm.Standardize(2), nn.Tanh(), erm.Affine(2)), set()),
        (lambda x: nn.Sequential(erm.Standardize(2), nn.ReLU(True), erm.Affine(2)), set()),
        (lambda x: nn.Sequential(nn.BatchNorm1d(2, affine=False), nn.Linear(2, 1)), set()),
        (lambda x: nn.Sequential(nn.Linear(2, 3).requires_grad_(False), erm.Affine(3)), set()),
        (lambda x: erm.RBFMachine(x[:20]), {"margin"}),
        (lambda x: OpaqueLinear(2), set()),
    ],
)
def test_which_bounds_apply(fit, build, expected, train, test):
    options = {"test": test, "penalty": RIDGE, "max_steps": 2, "restarts": 1}
    found = erm.certify(fit(build(train[0]), losses.logistic, train, **options))
    assert applying(found) == expected | {"hold-out"}
    assert all(row.note for row in found)


def test_pretrained_layers_can_be_vouched_for(train):
    model = nn.Sequential(nn.Linear(2, 3).requires_grad_(False), nn.ReLU(), erm.Affine(3))
    result = erm.fit(model, losses.logistic, train, penalty=RIDGE)
    assert applying(erm.certify(result, fixed_in_advance=True)) == {"VC", "margin"}


def test_a_model_that_mixes_rows_gets_no_bound(train, test):
    result = erm.fit(nn.Sequential(Centring(), erm.Affine(2)), losses.logistic, train, test=test)
    found = erm.certify(result)
    assert (applying(found), found.best, found.value, found.vacuous) == (set(), None, 1, True)


def test_scaling_outside_the_model_is_noticed():
    x, y = SOURCE.sample(300)
    for rows, expected in [(x, {"VC"}), (x[:200], {"VC", "hold-out"})]:
        z = (x - rows.mean(0)) / rows.std(0)
        result = erm.fit(
            erm.Affine(2), losses.logistic, (z[:200], y[:200]), test=(z[200:], y[200:])
        )
        assert applying(erm.certify(result)) == expected


def test_test_rows_that_were_used_void_their_bound(train, test):
    def note(model=None, options=None, **given):
        result = erm.fit(model or erm.Affine(2), losses.logistic, train, penalty=RIDGE, **given)
        row = erm.certify(result, **options or {})["hold-out"]
        assert not row.applies
        return row.note

    assert "400 of the 400 test rows are among the training rows" in note(test=train)
    mixed = tuple(torch.cat([a[5:8], b]) for a, b in zip(train, test, strict=True))
    assert "3 of the 103" in note(test=mixed)
    assert "validation rows" in note(test=test, validation=tuple(t.numpy() for t in test))
    assert "centres" in note(erm.RBFMachine(test[0][:10].float()), test=test)
    assert "used to choose" in note(options={"test_used": True}, test=test)
    assert "unequal test_weights" in note(test=test, test_weights=torch.rand(100))


def test_rows_that_repeat_by_chance_are_not_copies():
    for levels in (2, 30, 3000):
        ours, theirs = (fingerprints(torch.randint(levels, (n, 1))) for n in (400, 300))
        assert not copied_rows(ours, theirs)
        assert copied_rows(ours, ours) == 400
    assert copied_rows(ours, np.random.default_rng(0).permutation(ours)[:200]) == 200


def test_a_choice_among_many_fits_is_paid_for(train, test):
    path = erm.fit_many(
        erm.Affine(2), losses.logistic, train, test=test, penalty=L2(Each([1, 0.1]))
    )
    assert erm.certify(path[1], 0.1).value == erm.certify(path[1], 0.05, candidates=1).value


def test_weights(train):
    kept = torch.arange(400) < 150
    part, whole, unequal = (
        erm.certify(erm.fit(erm.Stumps(2), losses.zero_one, rows, weights=weights))
        for rows, weights in [
            ((train[0][kept], train[1][kept]), None),
            (train, kept),
            (train, kept + 1),
        ]
    )
    assert part == whole
    assert not applying(unequal)


def test_a_loaded_result(train, test, tmp_path):
    result = erm.fit(erm.Affine(2), losses.logistic, train, test=test)
    result.save(tmp_path / "plain")
    assert erm.certify(erm.load(tmp_path / "plain"), data=train, test=test) == erm.certify(result)
    with pytest.raises(ValueError, match="pass data="):
        erm.certify(erm.load(tmp_path / "plain"))
    options = {"validation": test, "weights": torch.rand(400)}
    erm.fit(erm.Affine(2), losses.logistic, train, **options).save(tmp_path / "steered")
    assert not applying(erm.certify(erm.load(tmp_path / "steered"), data=train, test=test))


def test_sparse_rows_get_the_hold_out_bound(train, test):
    ours, theirs = ((scipy.sparse.csr_array(x.numpy()), y) for x, y in (train, test))
    result = erm.fit(erm.Affine(2), losses.logistic, ours, test=theirs, penalty=RIDGE)
    dense = erm.fit(erm.Affine(2), losses.logistic, train, test=test, penalty=RIDGE)
    assert erm.certify(result).value == erm.certify(dense)["hold-out"].value
    assert not applying(erm.certify(result, test=ours))


def test_three_classes_with_names():
    y = torch.arange(900) % 3
    x, names = torch.randn(900, 3) + 4 * torch.eye(3)[y], np.array(["a", "b", "c"])[y]
    result = erm.fit(erm.Affine(3, 3), losses.cross_entropy, (x, names), penalty=RIDGE)
    found = erm.certify(result)
    assert applying(found) == {"VC"}
    assert found["VC"].empirical == np.mean(result.predict(x) != names) < found.value < 0.2


def test_bounded_losses_are_rescaled(train, test):
    result = erm.fit(erm.Affine(2), losses.logistic, train, test=test)
    ramp = erm.certify(result, loss=losses.ramp)
    assert applying(ramp) == {"hold-out", "Rademacher"}
    own = erm.certify(result, loss=lambda u, y: 2 + 5 * losses.ramp(u, y), loss_range=(2, 7))
    assert own.value == pytest.approx(2 + 5 * ramp["hold-out"].value)
    assert "hedged capital" in repr(own)
    with pytest.raises(ValueError, match="outside its range"):
        erm.certify(result, loss=losses.logistic, loss_range=(0, 0.1))


def test_tiny_samples_are_vacuous():
    found = erm.certify(erm.fit(erm.Affine(1), losses.hinge, ([0, 1], [0, 1]), penalty=RIDGE))
    assert found["margin"].status == found["VC"].status == "vacuous"
    assert "vacuous" in repr(found).splitlines()[0]


def test_refusals(train):
    with pytest.raises(ValueError, match="bounded loss, and squared"):
        erm.certify(erm.fit(erm.Affine(2), losses.squared, train))
    result = erm.fit(erm.Affine(2), losses.logistic, train)
    for delta in (0, 1, -0.1, math.nan, "0.05"):
        with pytest.raises(ValueError, match="delta"):
            erm.certify(result, delta)


def test_spambase_from_training_rows_alone(fit):
    table = reference.table("spambase.data", header=None)
    result = fit(erm.Affine(57), losses.logistic, (table.iloc[:, :-1], table[57]), penalty=L2(1e-4))
    found = erm.certify(result)
    assert found.best.name == "VC"
    assert found.best.empirical < found.value < 0.25


def test_datasets_and_streams(train, test):
    def certified(rows, held_out):
        result = erm.fit(erm.Affine(2), losses.logistic, rows, test=held_out, max_steps=2)
        return applying(erm.certify(result))

    loader = DataLoader(StackDataset(*train), batch_size=100, shuffle=True)
    assert certified(loader, TensorDataset(*test)) == {"hold-out", "VC", "margin"}
    assert certified(loader, loader) == {"VC", "margin"}
    batches = [tuple(part[start : start + 100] for part in train) for start in range(0, 400, 100)]
    assert certified(batches, test) == {"hold-out"}
    assert certified(batches, batches[2]) == set()


def test_rows_that_tuned_the_penalty_carry_no_hold_out_bound(train, test):
    options = {"penalty": RIDGE, "validation": test, "test": test, "steps": 2}
    tuned = erm.tune(erm.Affine(2), losses.logistic, train, **options)
    assert "validation rows" in erm.certify(tuned)["hold-out"].note
    assert erm.certify(tuned, test=SOURCE.sample(50))["hold-out"].applies


def test_a_callback_that_stops_the_fit_has_seen_the_test_risk(train, test):
    stop = [lambda moment: moment.step and moment.test_risk < 10]
    result = erm.fit(erm.Affine(2), losses.logistic, train, test=test, callbacks=stop)
    assert applying(erm.certify(result)) == {"VC", "margin"}
    assert erm.certify(result, test_used=False)["hold-out"].applies
    assert erm.certify(result, test=SOURCE.sample(50))["hold-out"].applies


class NearestLabel(nn.Module):
    """Linear in a feature that has memorised the labels, which no buffer holds."""

    def __init__(self, table):
        super().__init__()
        self.table, self.head = table, nn.Linear(1, 1)

    def forward(self, x):
        rows, labels = map(torch.as_tensor, self.table)
        return self.head(labels[torch.cdist(x, rows.to(x)).argmin(1), None].to(x))


@pytest.mark.parametrize("convert", [torch.clone, torch.Tensor.numpy])
def test_data_in_plain_attributes_void_the_training_bounds(convert):
    noise = torch.randn(200, 2), torch.randn(200).sign()
    model = NearestLabel([*map(convert, noise)])
    found = erm.certify(erm.fit(model, losses.logistic, noise, penalty=RIDGE))
    assert not applying(found)
    assert "'table'" in found["VC"].note


def test_repeating_a_sample_does_not_tighten_its_bounds(train, test):
    ours, theirs = (tuple(torch.cat([part] * 3) for part in rows) for rows in (train, test))
    found = erm.certify(erm.fit(erm.Affine(2), losses.logistic, ours, test=theirs))
    assert not applying(found)
    assert "3 copies" in found["VC"].note
    some = tuple(torch.cat([part, part[:7]]) for part in train)
    found = erm.certify(erm.fit(erm.Affine(2), losses.logistic, some))
    assert "7 rows repeat" in found["VC"].assumptions
