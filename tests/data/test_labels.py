import numpy as np
import pandas as pd
import pytest
import torch

import torch_erm as erm
from tests.helpers import array, close
from torch_erm import losses


@pytest.mark.parametrize("names", [(0, 1), (1, 2), (False, True), (0.0, 1.0), ("ham", "spam")])
@pytest.mark.parametrize("wrap", [np.asarray, list, pd.Series, pd.Categorical, pd.DataFrame])
def test_any_two_labels_give_the_same_fit(fit, signs, names, wrap):
    x, y = signs
    expected = fit(erm.Affine(4), losses.logistic, signs)
    labels = np.array(names)[array(y > 0).astype(int)]
    result = fit(erm.Affine(4), losses.logistic, (x, wrap(labels)))
    close(result.model.weight, expected.model.weight, 1e-6)
    wanted = np.array(names)[array(expected.predict(x) > 0).astype(int)]
    assert array(result.predict(x)).dtype.kind == wanted.dtype.kind
    assert array(result.predict(x)).tolist() == wanted.tolist()


def test_classes_fixes_the_order(fit, signs):
    usual = fit(erm.Affine(4), losses.logistic, signs)
    flipped = fit(erm.Affine(4), losses.logistic, signs, classes=[1, -1])
    close(flipped.model.weight, -usual.model.weight, 1e-6)
    close(flipped.predict(signs[0]), usual.predict(signs[0]))


def test_indices_keep_their_output_when_a_class_is_absent(fit, signs):
    x, y = signs
    with pytest.warns(erm.ConvergenceWarning, match="no minimiser"):
        result = fit(erm.Affine(4, 3), losses.cross_entropy, (x, y.long() + 1))
    assert result.classes == [0, 1, 2]
    assert set(result.predict(x).tolist()) == {0, 2}


def test_the_test_set_uses_the_training_coding(fit, signs):
    x, y = signs
    labels = np.where(y > 0, "b", "a")
    result = fit(erm.Affine(4), losses.hinge, (x, labels), test=(x[y > 0], labels[y > 0]))
    close(
        result.test_risk,
        losses.hinge(result.model(x.to(result.model.weight)).cpu(), y)[y > 0].mean(),
    )


def test_zero_one_beside_a_regression_loss_needs_signs(fit, signs):
    x, y = signs
    result = fit(erm.Affine(4), losses.squared, signs, metrics=[losses.zero_one])
    close(result.train_metrics["zero_one"], (result.predict(x).cpu().sign() != y).double().mean())
    with pytest.raises(ValueError, match=r"zero_one loss needs labels -1 and \+1"):
        fit(erm.Affine(4), losses.squared, (x, y > 0), metrics=[losses.zero_one])


def test_several_labels_per_row_are_fitted_one_by_one(fit, signs):
    x, y = signs
    other = torch.randn(120).sign().double()
    both = fit(erm.Affine(4, 2), losses.hinge, (x, torch.stack([y, other], 1) > 0))
    alone = [fit(erm.Affine(4), losses.hinge, (x, labels)).train_risk for labels in (y, other)]
    close(both.train_risk, sum(alone), 1e-8)
    assert both.predict(x).shape == (120, 2)
