"""The device and the random generators of a fit."""

import contextlib
import os
from collections.abc import Callable, Iterator

import torch
from torch import nn
from torch.distributions import Distribution

from torch_erm.problem.modules import device_of

Device = torch.device | str | int | None


def resolve_device(device: Device, module: nn.Module, distributed: bool = False) -> torch.device:
    """The device asked for, which must exist, or else the module's own."""
    if device is None:
        return device_of(module) or torch.device("cpu")
    try:
        wanted = torch.device(device)
    except (RuntimeError, TypeError) as error:
        raise ValueError(f"device={device!r} is not available: {error}") from error
    if wanted.type == "cpu":
        return torch.device("cpu")
    if wanted.type != "cuda":
        raise ValueError(f"device={device!r} is not supported; use 'cpu' or 'cuda'")
    if (wanted.index or 0) >= (count := torch.cuda.device_count()):
        raise ValueError(
            f"device={device!r} is not available: PyTorch {torch.__version__} finds "
            f"{count or 'no'} CUDA GPU{'s' if count > 1 else ''} here; use device='cpu'"
        )
    if distributed and wanted.index is None:
        return torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)) % count)
    return torch.device(
        "cuda", torch.cuda.current_device() if wanted.index is None else wanted.index
    )


def _generators(device: torch.device) -> list[torch.Generator]:
    if device.type != "cuda":
        return [torch.default_generator]
    torch.cuda.init()
    return [torch.default_generator, torch.cuda.default_generators[device.index]]


def random_states(device: torch.device) -> list[torch.Tensor]:
    return [generator.get_state() for generator in _generators(device)]


def restore_random_states(device: torch.device, states: list[torch.Tensor]) -> None:
    for generator, state in zip(_generators(device), states, strict=True):
        generator.set_state(state)


@contextlib.contextmanager
def seeded(seed: int, device: torch.device) -> Iterator[Callable[[int], None]]:
    """Seed the generators that a module on `device` draws from, and restore them afterwards.

    Yields a function that seeds them again.
    """
    generators, states = _generators(device), random_states(device)

    def reseed(number: int) -> None:
        for generator in generators:
            generator.manual_seed(number)

    try:
        reseed(seed)
        yield reseed
    finally:
        restore_random_states(device, states)


def diverging(rank: int, device: torch.device) -> contextlib.AbstractContextManager[object]:
    """Random numbers that differ between workers, while their generators stay in step."""
    return seeded(int(torch.randint(2**62, ())) + rank, device)


@contextlib.contextmanager
def unchecked_distributions() -> Iterator[None]:
    """At an overlong trial step a likelihood must give NaN, which solvers back away from."""
    before = Distribution._validate_args
    Distribution.set_default_validate_args(False)
    try:
        yield
    finally:
        Distribution.set_default_validate_args(before)


@contextlib.contextmanager
def isolated(seed: int, device: torch.device) -> Iterator[None]:
    """Shield a fit from the caller's autograd, autocast and random state, and them from it."""
    with (
        torch.inference_mode(False),
        torch.no_grad(),
        torch.autocast(device.type, enabled=False),
        seeded(seed, device),
    ):
        yield
