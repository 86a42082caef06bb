import pytest
import torch
from sklearn import kernel_ridge, svm
from sklearn.metrics.pairwise import rbf_kernel

import torch_erm as erm
from tests.helpers import close
from torch_erm import losses, penalties


@pytest.mark.parametrize(
    ("build", "kernel"),
    [
        (lambda x: erm.RBFMachine(x, 0.3, bias=False), {"kernel": "rbf"}),
        (lambda x: erm.PolynomialKernelMachine(x, 3, 0.3, bias=False), {"kernel": "poly"}),
    ],
)
def test_l2_gives_kernel_ridge_regression(fit, line, build, kernel):
    (x, y), new = line, torch.randn(9, 4).double()
    peer = kernel_ridge.KernelRidge(0.01 * 120 / 2, gamma=0.3, **kernel).fit(x, y)
    result = fit(build(x), losses.squared, line, penalty=penalties.L2(0.01))
    close(result.predict(new), peer.predict(new), 1e-7)


def test_the_penalty_is_the_rkhs_norm_and_hinge_gives_an_svm(fit, signs):
    (x, y), model = signs, erm.RBFMachine(signs[0], 0.3)
    result = fit(model, losses.hinge, signs, penalty=penalties.L2(0.01))
    alpha = model.dual_coefficients()[0].numpy()
    close(result.penalty, 0.005 * alpha @ rbf_kernel(x, gamma=0.3) @ alpha, 1e-7)
    peer = svm.SVC(C=1 / 1.2, gamma=0.3, tol=1e-9).fit(x, y)
    close(model(x)[:, 0], peer.decision_function(x), 0, 1e-5)


def test_random_features_approximate_the_kernel(line):
    features = erm.RandomFourierMachine(4, 20_000, gamma=0.3).features(line[0])
    close(features @ features.T, rbf_kernel(line[0], gamma=0.3), 0, 0.04)
