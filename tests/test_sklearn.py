import functools
import pickle

import numpy as np
import pytest
import torch
from sklearn import linear_model
from sklearn.datasets import load_diabetes, load_iris
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.multiclass import OneVsRestClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks
from torch import nn

import torch_erm as erm
from torch_erm import losses, penalties, solvers
from torch_erm.sklearn import ERMClassifier, ERMRegressor

IRIS, DIABETES = load_iris(return_X_y=True), load_diabetes(return_X_y=True)
EXACT = {"solver": "newton-cholesky", "tol": 1e-10}


@parametrize_with_checks([ERMRegressor(), ERMClassifier()])
def test_scikit_learns_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize(
    ("settings", "peer"),
    [
        ({}, linear_model.LinearRegression()),
        ({"penalty": penalties.L1(0.2)}, linear_model.Lasso(0.1, tol=1e-12)),
        ({"loss": losses.poisson}, linear_model.PoissonRegressor(alpha=0, **EXACT)),
    ],
)
def test_regressors_agree_with_scikit_learn(settings, peer, device):
    own, peer = ERMRegressor(**settings, device=device).fit(*DIABETES), peer.fit(*DIABETES)
    np.testing.assert_allclose(own.predict(DIABETES[0]), peer.predict(DIABETES[0]), rtol=1e-5)
    np.testing.assert_allclose(own.coef_, peer.coef_, rtol=1e-4, atol=1e-4)
    assert own.intercept_ == pytest.approx(peer.intercept_)


@pytest.mark.parametrize("rows", [slice(50, None), slice(None)])
def test_the_default_classifier_is_scikit_learns_logistic_regression(rows, device):
    x, y = IRIS[0][rows], np.array(["c", "a", "b"])[IRIS[1][rows]]
    weights = np.arange(len(y)) % 4
    own = ERMClassifier(device=device).fit(x, y, weights)
    peer = linear_model.LogisticRegression(**EXACT).fit(x, y, weights)
    np.testing.assert_allclose(own.predict_proba(x), peer.predict_proba(x), atol=1e-5)
    np.testing.assert_allclose(own.coef_, peer.coef_, atol=1e-4)
    assert own.predict(x).tolist() == peer.predict(x).tolist()


def test_other_losses_set_each_class_against_the_rest():
    x = IRIS[0]
    own = ERMClassifier(loss=losses.logistic).fit(*IRIS)
    peer = OneVsRestClassifier(linear_model.LogisticRegression(**EXACT)).fit(*IRIS)
    np.testing.assert_allclose(own.predict_proba(x), peer.predict_proba(x), atol=1e-4)
    own = ERMClassifier(loss=losses.squared, penalty=penalties.L2(2 / 150)).fit(*IRIS)
    peer = linear_model.RidgeClassifier().fit(*IRIS)
    np.testing.assert_allclose(own.decision_function(x), peer.decision_function(x), atol=1e-8)
    hinge = ERMClassifier(loss=losses.hinge).fit(*IRIS)
    assert hinge.score(*IRIS) > 0.9
    assert not hasattr(hinge, "predict_proba")


def test_a_grid_search_over_a_pipeline_finds_the_degree():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(60, 1))
    y = x[:, 0] ** 3 + 0.1 * rng.normal(size=60)
    models = [functools.partial(erm.Polynomial, degree=degree) for degree in (1, 3)]
    grid = {"ermregressor__model": models, "ermregressor__penalty": [None, penalties.L2(10)]}
    search = GridSearchCV(make_pipeline(StandardScaler(), ERMRegressor()), grid, cv=3).fit(x, y)
    assert search.best_params_ == {"ermregressor__model": models[1], "ermregressor__penalty": None}
    assert search.best_score_ > 0.98


@pytest.mark.parametrize("loss", [None, nn.CrossEntropyLoss(label_smoothing=0.1)])
def test_a_users_network_is_only_read(loss):
    x, y = IRIS[0][50:].reshape(100, 2, 2), IRIS[1][50:]
    model = nn.Sequential(
        nn.Flatten(), erm.Standardize(4), nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 2)
    )
    before, state = [p.clone() for p in model.parameters()], torch.get_rng_state()
    estimator = ERMClassifier(
        model, loss, solver=solvers.FirstOrder(torch.optim.Adam, lr=0.1, epochs=30)
    )
    first = estimator.fit(x, y).predict_proba(x)
    assert np.array_equal(first, estimator.fit(x, y).predict_proba(x))
    assert estimator.score(x, y) > 0.9
    assert all(map(torch.equal, before, model.parameters()))
    assert torch.equal(state, torch.get_rng_state())
    assert not hasattr(estimator, "coef_")


def test_an_earlier_fit_does_not_leak_into_cross_validation():
    x, y = torch.randn(40, 80).double(), torch.randn(40).double()
    model = erm.fit(erm.Affine(80), losses.squared, (x, y)).model
    estimator = ERMRegressor(model, solver=solvers.FirstOrder(torch.optim.SGD, lr=0.01, epochs=2))
    assert cross_val_score(estimator, x.numpy(), y.numpy(), cv=2).max() < 0.2


def test_a_pickle_holds_no_training_rows():
    x = np.random.default_rng(0).normal(size=(5000, 2))
    assert len(pickle.dumps(ERMRegressor().fit(x, x[:, 0], np.ones(5000)))) < 10_000


def test_a_model_of_the_wrong_size_is_explained():
    with pytest.raises(ValueError, match="3 classes, but the model has 2 outputs"):
        ERMClassifier(erm.Affine(4, 2)).fit(*IRIS)
    with pytest.raises(TypeError, match=r"model must be a torch\.nn\.Module, or a function"):
        ERMRegressor("affine").fit(*DIABETES)


def test_text_features_stay_sparse_and_give_logistic_regression():
    texts = ["red apple", "green apple pie", "red car", "fast green car", "blue sky", "red sky"]
    labels = ["food", "food", "road", "road", "air", "air"]
    ours = make_pipeline(TfidfVectorizer(), ERMClassifier()).fit(texts, labels)
    peer = make_pipeline(TfidfVectorizer(), linear_model.LogisticRegression(tol=1e-10)).fit(
        texts, labels
    )
    new = ["blue apple", "fast sky"]
    np.testing.assert_allclose(ours.predict_proba(new), peer.predict_proba(new), atol=1e-6)


@pytest.mark.parametrize("classes", [2, 3])
def test_a_sigmoid_with_bce_loss_equals_the_logistic_loss(classes):
    def with_sigmoid(in_features, out_features):
        return nn.Sequential(nn.Linear(in_features, out_features), nn.Sigmoid()).double()

    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(60, 2)), rng.integers(classes, size=60)
    ours = ERMClassifier(with_sigmoid, nn.BCELoss()).fit(x, y)
    plain = ERMClassifier(loss=losses.logistic, penalty=None).fit(x, y)
    np.testing.assert_allclose(ours.predict_proba(x), plain.predict_proba(x), atol=1e-5)
    assert (ours.predict(x) == plain.predict(x)).all()
