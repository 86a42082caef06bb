"""A fit that is stopped anywhere and called again ends as if it had never stopped."""

import multiprocessing
import os
import random
import signal
import time

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn
from torch.optim.lr_scheduler import CosineAnnealingLR

import torch_erm as erm
from tests.helpers import teacher_sample
from torch_erm import Each, losses, penalties, solvers
from torch_erm.data import archive
from torch_erm.solvers import first_order
from torch_erm.training.resuming import checkpoint


@pytest.fixture(autouse=True)
def _save_at_every_chance(monkeypatch):
    monkeypatch.setattr(checkpoint, "_SECONDS", 0)
    monkeypatch.setattr(checkpoint, "_MOST_SHARE_OF_TIME", float("inf"))
    monkeypatch.setattr(first_order, "_MOST_UPDATES_PER_PAUSE", 3)
    monkeypatch.setattr(archive, "_flush", lambda *_: None)


def noisy_net():
    return nn.Sequential(nn.Linear(3, 8), nn.BatchNorm1d(8), nn.Dropout(0.2), nn.Linear(8, 1))


def adam(lr=0.01, **options):
    return solvers.FirstOrder(
        lr=lr, epochs=4, batch_size=16, scheduler=lambda o: CosineAnnealingLR(o, 4), **options
    )


X, Y, _ = teacher_sample(0, 0.3, 120)
TEST = X[:50] + 0.1, Y[:50]
CALLS = {
    "adam": lambda **o: erm.fit(noisy_net(), losses.squared, (X, Y), solver=adam(), test=TEST, **o),
    "default": lambda **o: erm.fit(noisy_net(), losses.squared, (X, Y), max_steps=4, **o),
    "float16": lambda **o: erm.fit(
        noisy_net(), losses.squared, (X, Y), solver=adam(precision=torch.float16), **o
    ),
    "stream": lambda **o: erm.fit(
        noisy_net(), losses.squared, [(X[:70], Y[:70]), (X[70:], Y[70:])], solver=adam(), **o
    ),
    "validation": lambda **o: erm.fit(
        noisy_net(), losses.squared, (X, Y), solver=adam(0.1), validation=(X, -Y), patience=2, **o
    ),
    "torch lbfgs": lambda **o: erm.fit(
        erm.ReLUNet(3, 4, 1),
        losses.squared,
        (X, Y),
        solver=solvers.FirstOrder(torch.optim.LBFGS, 0.1, 6, max_iter=2),
        **o,
    ),
    "restarts": lambda **o: erm.fit(
        erm.ReLUNet(3, 2, 1), losses.squared, (X, Y), test=TEST, tol=1e-2, **o
    ),
    "newton": lambda **o: erm.fit(erm.Affine(3), losses.logistic, (X, Y > 0), **o),
    "hinge": lambda **o: erm.fit(erm.Affine(3), losses.hinge, (X, Y > 0), **o),
    "lasso": lambda **o: erm.fit(
        erm.Affine(3), losses.absolute, (X, Y), penalty=penalties.L1(0.01), **o
    ),
    "many nets": lambda **o: erm.fit_many(
        noisy_net(), losses.squared, (X, Y), solver=adam(), seed=Each(range(4)), memory=3e5, **o
    ),
    "many that end apart": lambda **o: erm.fit_many(
        erm.Affine(3),
        losses.squared,
        (X, Y),
        solver=solvers.FirstOrder(torch.optim.SGD, Each([0.4, 0.1, 0.02]), 60, momentum=0.1),
        **o,
    ),
}


def call(name, seed=0, **options):
    torch.manual_seed(seed)
    return CALLS[name](**options)


def assert_identical(found, expected):
    if isinstance(expected, erm.Results):
        torch.testing.assert_close(found.params, expected.params, rtol=0, atol=0)
        assert torch.equal(found.steps, expected.steps)
    else:
        state = found.model.state_dict(), expected.model.state_dict()
        torch.testing.assert_close(*state, rtol=0, atol=0)
        assert (found.history, found.solver) == (expected.history, expected.solver)
    assert found.status == expected.status


@pytest.mark.parametrize("name", CALLS)
def test_resuming_from_any_save_gives_the_same_bits(name, tmp_path, monkeypatch):
    path, saves, write = tmp_path / "fit", [], checkpoint.write_archive
    expected = call(name)
    with monkeypatch.context() as patch:
        patch.setattr(
            checkpoint, "write_archive", lambda *a: (write(*a), saves.append(path.read_bytes()))
        )
        assert_identical(call(name, checkpoint=path), expected)
    assert len(saves) > 3
    monkeypatch.setattr(checkpoint, "_SECONDS", 100)
    for saved in [saves[0], saves[len(saves) // 3], saves[-len(saves) // 3], *saves[-2:]]:
        path.write_bytes(saved)
        # The script draws other starting weights this time.
        assert_identical(call(name, seed=1, checkpoint=path), expected)


def curve(log_dir):
    events = EventAccumulator(str(log_dir / "test")).Reload()
    return [(event.step, event.value) for event in events.Scalars("risk/squared")]


def victim(name, folder, delay, during_write):
    """Runs in a fresh process, and dies with no chance to tidy up."""
    torch.set_num_threads(1)  # OpenMP's threads do not survive a fork.
    checkpoint._SECONDS, checkpoint._MOST_SHARE_OF_TIME = 0, float("inf")
    first_order._MOST_UPDATES_PER_PAUSE, save, count = 3, archive.save_file, iter(range(delay))

    def doomed(tensors, path, header):
        save(tensors, path, header)
        if next(count, None) is None:
            if during_write:
                os.truncate(path, os.path.getsize(path) // 2)
                os.kill(os.getpid(), signal.SIGKILL)
            signal.signal(signal.SIGALRM, lambda *_: os.kill(os.getpid(), signal.SIGKILL))
            signal.setitimer(signal.ITIMER_REAL, 1e-4 + random.Random(delay).random() / 500)

    archive.save_file = doomed
    call(name, checkpoint=folder / "fit", log_dir=folder / "log")
    time.sleep(5)


@pytest.fixture
def _one_thread():
    """Rounding depends on the number of threads, so all parts of a run need the same."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.mark.usefixtures("_one_thread")
@pytest.mark.parametrize("name", ["adam", "many nets"])
def test_sigkill_at_random_moments_and_during_a_write(name, tmp_path):
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__, "torch._dynamo", "torch.utils.tensorboard"])
    for delay, during_write in [(1, False), (2, True), (2, False), (0, True)]:
        process = context.Process(target=victim, args=(name, tmp_path, delay, during_write))
        process.start()
        process.join()
        assert process.exitcode == -signal.SIGKILL
    expected = call(name, log_dir=tmp_path / "whole")
    found = call(name, checkpoint=tmp_path / "fit", log_dir=tmp_path / "log")
    assert_identical(found, expected)
    assert sorted(entry.name for entry in tmp_path.iterdir()) == ["fit", "log", "whole"]
    if name == "adam":
        assert curve(found.log_dir) == curve(expected.log_dir)


@pytest.mark.parametrize("name", ["adam", "many nets"])
def test_a_call_that_ran_out_of_time_is_continued(name, tmp_path):
    expected = call(name)
    for seconds in (1e-3, 0.05):
        call(name, checkpoint=tmp_path / "fit", max_seconds=seconds)
    assert_identical(call(name, checkpoint=tmp_path / "fit"), expected)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"data": (X, Y.flip(0))}, "data"),
        ({"loss": losses.huber(2.0)}, "loss"),
        ({"model": erm.Affine(3, bias=False)}, "model"),
        ({"penalty": penalties.L2(0.1000001)}, "penalty"),
        ({"solver": adam(0.02)}, "solver"),
        ({"seed": 1}, "seed"),
    ],
)
def test_another_calls_checkpoint_is_refused_and_kept(change, cause, tmp_path):
    path = tmp_path / "fit"
    first = {"model": erm.Affine(3), "loss": losses.huber(1.0), "data": (X, Y), "solver": adam()}
    first |= {"penalty": penalties.L2(0.1), "checkpoint": path}
    erm.fit(**first)
    saved = path.read_bytes()
    with pytest.raises(ValueError, match=f"differs in: {cause}"):
        erm.fit(**first | change)
    assert path.read_bytes() == saved


def test_a_foreign_file_is_refused_and_kept(tmp_path):
    (path := tmp_path / "notes").write_text("my notes")
    with pytest.raises(ValueError, match="not a torch_erm checkpoint"):
        call("newton", checkpoint=path)
    assert path.read_text() == "my notes"
