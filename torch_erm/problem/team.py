"""The workers that share a fit, on `torch.distributed`."""

import atexit
import os
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

T = TypeVar("T")


@dataclass(frozen=True)
class Team:
    """The default is one worker alone, for which every method does nothing."""

    rank: int = 0
    size: int = 1

    @classmethod
    def joined(cls, device: torch.device) -> "Team":
        """The default process group, which is started from torchrun's variables if need be."""
        if device.type == "cuda":
            torch.cuda.set_device(device)  # NCCL sends objects through the current device.
        if not dist.is_initialized():
            if "RANK" not in os.environ:
                raise ValueError(
                    "distributed=True needs several workers; start the script with "
                    "torchrun --standalone --nproc-per-node 2"
                )
            dist.init_process_group("cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo")
            atexit.register(lambda: dist.is_initialized() and dist.destroy_process_group())
        return cls(dist.get_rank(), dist.get_world_size())

    @property
    def leads(self) -> bool:
        return self.rank == 0

    def share(self, count: int) -> slice:
        return slice(count * self.rank // self.size, count * (self.rank + 1) // self.size)

    def summed(self, tensors: list[Tensor]) -> list[Tensor]:
        """Each tensor's sum over the workers, from one message."""
        if self.size == 1:
            return tensors
        flat = torch.cat([tensor.flatten() for tensor in tensors])
        dist.all_reduce(flat)
        parts = zip(flat.split([tensor.numel() for tensor in tensors]), tensors, strict=True)
        return [part.view(tensor.shape) for part, tensor in parts]

    def any(self, flag: bool) -> bool:
        """Clocks and callbacks differ between workers, which must all stop at the same step."""
        return flag if self.size == 1 else any(self.gathered(flag))

    def gathered(self, value: T) -> list[T]:
        if self.size == 1:
            return [value]
        values: list[Any] = [None] * self.size
        dist.all_gather_object(values, value)
        return values

    def from_leader(self, value: T) -> T:
        values = [value if self.leads else None]
        if self.size > 1:
            dist.broadcast_object_list(values, 0)
        return values[0]  # type: ignore[return-value]


ALONE = Team()
