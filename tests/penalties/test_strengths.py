import pytest
import torch

import torch_erm as erm
from tests.helpers import close
from torch_erm import Each, losses, penalties, solvers


def ridge(x, y, strengths):
    x, y = x - x.mean(0), y - y.mean(0)
    return torch.linalg.solve(2 * x.T @ x / len(x) + strengths.diag(), 2 * x.T @ y / len(x))


@pytest.mark.parametrize("rows", [40, 6])
@pytest.mark.parametrize(
    "options",
    [{}, {"constraint": penalties.Box(-99, 99)}, {"solver": solvers.LBFGS()}],
    ids=["direct", "constrained", "lbfgs"],
)
def test_one_ridge_strength_per_feature(fit, rows, options):
    x, y = torch.randn(rows, 9).double(), torch.randn(rows, 2).double()
    strengths = torch.tensor([0, 1e-3, 0.1, 0.1, 0, 1, 1, 10, 1e3]).double()
    result = fit(
        erm.Affine(9, 2), losses.squared, (x, y), penalty=penalties.L2(strengths), **options
    )
    close(result.model.weight.T, ridge(x, y, strengths), atol=1e-4 if options else 1e-9)
    close(result.penalty, (strengths * result.model.weight.cpu().square()).sum() / 2, rtol=1e-6)


def test_strengths_for_each_fit_and_for_each_output(fit, fit_many, line):
    (x, y), strengths = line, torch.rand(2, 4).double()
    expected = torch.stack([ridge(x, y, own) for own in strengths])
    fits = fit_many(erm.Affine(4), losses.squared, line, penalty=penalties.L2(Each(strengths)))
    close(fits.params["weight"][:, 0], expected)
    twice = x, torch.stack([y, y], 1)
    result = fit(erm.Affine(4, 2), losses.squared, twice, penalty=penalties.L2(strengths))
    close(result.model.weight, expected, atol=1e-6)


def test_lasso_strengths_equal_rescaled_features(fit, line):
    (x, y), strengths = line, torch.tensor([0.1, 0.5, 3.0, 1.0]).double()
    own = fit(erm.Affine(4), losses.squared, line, penalty=penalties.L1(strengths.numpy()))
    plain = fit(erm.Affine(4), losses.squared, (x / strengths, y), penalty=penalties.L1(1))
    close(own.model.weight.cpu() * strengths, plain.model.weight, atol=1e-6)


def test_a_result_keeps_the_strength_that_it_was_fitted_with(fit, line):
    strength = torch.tensor(0.5, requires_grad=True)
    result = fit(erm.Affine(4), losses.squared, line, penalty=penalties.L2(strength))
    strength.detach().zero_()
    assert repr(result.call.penalty) == "L2(0.5)"


def test_bad_strengths(fit, line):
    with pytest.raises(ValueError, match="strength of L2 at 1 must not be negative"):
        penalties.L2([1, -1])
    with pytest.raises(TypeError, match="must be a number"):
        penalties.L2Ball([1, 2])
    with pytest.raises(ValueError, match=r"3 coefficients, but there are 4.*Each"):
        fit(erm.Affine(4), losses.squared, line, penalty=penalties.L2([1, 2, 3]))
