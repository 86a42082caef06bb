import functools

import pytest

import torch_erm as erm


@pytest.fixture
def cross_validate(device):
    return functools.partial(erm.cross_validate, device=device)


@pytest.fixture
def learning_curve(device):
    return functools.partial(erm.learning_curve, device=device)


@pytest.fixture
def no_fits(monkeypatch):
    """Fails the test if a study gets as far as a fit."""
    monkeypatch.setattr(
        "torch_erm.studies.trainer.fit_many", lambda *_, **__: pytest.fail("a fit was started")
    )
