"""Two workers on one machine, one of which dies and is restarted."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import torch_erm as erm
from tests.training import distributed_calls


@pytest.fixture(scope="module")
def launched(tmp_path_factory):
    folder, script = tmp_path_factory.mktemp("workers"), distributed_calls.__file__
    command = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
    command += ["--local-addr", "127.0.0.1", "--nproc-per-node", "2", script, str(folder)]
    root = str(Path(erm.__file__).parents[1])
    environment = os.environ | {"PYTHONPATH": root, "OMP_NUM_THREADS": "1"}
    first, second = (
        subprocess.run(command, env=environment, capture_output=True, text=True, timeout=200)
        for _ in range(2)
    )
    assert first.returncode != 0
    assert (folder / "died").exists(), first.stderr
    assert second.returncode == 0, second.stderr
    return folder, [torch.load(folder / f"{rank}.pt") for rank in range(2)]


def test_two_workers_give_the_answers_of_one(launched):
    first, second = (found["alike"] for found in launched[1])
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    torch.testing.assert_close(first, distributed_calls.outcomes(), rtol=1e-8, atol=1e-10)


def test_a_run_resumes_after_a_worker_dies(launched):
    folder, workers = launched
    for found in workers:
        torch.testing.assert_close(found["resumed"], workers[0]["noisy"], rtol=0, atol=0)
        assert found["log"] == str(folder / "log")
    assert len(list(folder.glob("**/*tfevents*"))) == 1


def test_workers_with_different_data_are_refused(launched):
    assert all("worker 1 differs in: data" in found["refusal"] for found in launched[1])


def test_it_needs_torchrun(line):
    with pytest.raises(ValueError, match="torchrun"):
        erm.fit(erm.Affine(4), erm.losses.squared, line, distributed=True)
