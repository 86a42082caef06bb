"""The device and the random generators of a fit."""

import contextlib
from collections.abc import Callable, Iterator

import torch
from torch import nn

from torch_erm.problem.modules import device_of

Device = torch.device | str | int | None


def resolve_device(device: Device, module: nn.Module) -> torch.device:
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
    return torch.device(
        "cuda", torch.cuda.current_device() if wanted.index is None else wanted.index
    )


@contextlib.contextmanager
def seeded(seed: int, device: torch.device) -> Iterator[Callable[[int], None]]:
    """Seed the generators that a module on `device` draws from, and restore them afterwards.

    Yields a function that seeds them again.
    """
    generators = [torch.default_generator]
    if device.type == "cuda":
        torch.cuda.init()
        generators.append(torch.cuda.default_generators[device.index])
    states = [generator.get_state() for generator in generators]

    def reseed(number: int) -> None:
        for generator in generators:
            generator.manual_seed(number)

    try:
        reseed(seed)
        yield reseed
    finally:
        for generator, state in zip(generators, states, strict=True):
            generator.set_state(state)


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
