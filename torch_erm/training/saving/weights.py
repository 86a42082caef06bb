"""A module's parameters, buffers and extra state, out of it and into another."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from torch_erm.hypotheses.monomials import Terms
from torch_erm.problem.structure import full_name
from torch_erm.training.saving.plain import plain

_EXTRA_STATE = "_extra_state"


class Mismatch(ValueError):
    """The weights belong to another architecture."""


def tensors_of(module: nn.Module) -> dict[str, Tensor]:
    """Every parameter and buffer under each of its names, but for a polynomial's index tables."""
    return {
        full_name(prefix, name): tensor
        for prefix, part in module.named_modules(remove_duplicate=False)
        if not isinstance(part, Terms)
        for source in (part.named_parameters, part.named_buffers)
        for name, tensor in source(recurse=False, remove_duplicate=False)
    }


@dataclass(frozen=True)
class Weights:
    tensors: dict[str, Tensor]
    tied: dict[str, str]
    """For each further name of a tensor, the name under which it is stored."""
    frozen: list[str]
    transient: list[str]
    """Buffers that `state_dict` leaves out. They may be caches, so they need not match."""
    extra_state: dict[str, Any]
    """What modules return from `get_extra_state`, unless it is a tensor."""

    @classmethod
    def of(cls, module: nn.Module) -> "Weights":
        named, state = tensors_of(module), module.state_dict()
        first_names = {id(tensor): name for name, tensor in reversed(named.items())}
        tied = {n: first_names[id(t)] for n, t in named.items() if first_names[id(t)] != n}
        tensors = {name: tensor for name, tensor in named.items() if name not in tied}
        frozen = [n for n, t in tensors.items() if _is_parameter(t) and not t.requires_grad]
        transient = [n for n, t in named.items() if not _is_parameter(t) and n not in state]
        extra_state = {}
        for name, part in _stateful(module).items():
            if isinstance(value := part.get_extra_state(), Tensor):
                tensors[name] = value
            else:
                extra_state[name] = plain(value, name)
        return cls(tensors, tied, frozen, transient, extra_state)

    def to_json(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "tensors"}

    def check(self, module: nn.Module) -> None:
        """Raise `Mismatch` unless `fill` will succeed."""
        own, stored, transient = tensors_of(module), self._stored(), set(self.transient)
        needed = (own.keys() & module.state_dict().keys()) | _stateful(module).keys()
        if missing := sorted(needed - stored.keys() - self.extra_state.keys()):
            raise Mismatch(f"the file lacks the model's {_listed(missing)}")
        if spare := sorted(stored.keys() - own.keys() - needed - transient):
            raise Mismatch(f"the model lacks the file's {_listed(spare)}")
        first_names: dict[int, str] = {}
        for name in (name for name in own if name in stored and name not in transient):
            tensor, value = own[name], stored[name]
            if tensor.shape != value.shape:
                raise Mismatch(
                    f"{name} has shape {tuple(tensor.shape)} in the model, but "
                    f"{tuple(value.shape)} in the file"
                )
            if tensor.is_floating_point() != value.is_floating_point():
                raise Mismatch(f"{name} is {tensor.dtype} in the model, {value.dtype} in the file")
            if stored[first := first_names.setdefault(id(tensor), name)] is not value:
                raise Mismatch(f"the model ties {name} to {first}, but the file does not")

    def adopt(self, skeleton: nn.Module) -> None:
        """Make these very tensors a rebuilt module's own, tied as they were."""
        made: dict[int, Tensor] = {}
        stored = self._stored()
        for name, tensor in tensors_of(skeleton).items():
            value = stored[name]
            value = made.setdefault(
                id(value), nn.Parameter(value) if _is_parameter(tensor) else value
            )
            owner, _, attribute = name.rpartition(".")
            setattr(skeleton.get_submodule(owner), attribute, value)

    def fill(self, module: nn.Module) -> None:
        """Give the module's tensors copies of these values, in the saved dtypes."""
        stored = self._stored()
        for name, tensor in tensors_of(module).items():
            if name in stored and stored[name].shape == tensor.shape:
                # New memory, since an earlier result may share the old.
                tensor.grad, tensor.data = None, stored[name].to(tensor.device, copy=True)
        for name, part in _stateful(module).items():
            saved = stored[name].clone() if name in stored else plain(self.extra_state[name])
            part.set_extra_state(saved)

    def freeze(self, module: nn.Module) -> None:
        """Make the same parameters trainable as were."""
        frozen = set(self.frozen)
        for name, parameter in module.named_parameters():
            parameter.requires_grad_(self.tied.get(name, name) not in frozen)

    def _stored(self) -> dict[str, Tensor]:
        return self.tensors | {name: self.tensors[first] for name, first in self.tied.items()}


def _is_parameter(tensor: Tensor) -> bool:
    return isinstance(tensor, nn.Parameter)


def _stateful(module: nn.Module) -> dict[str, nn.Module]:
    """The parts that keep extra state, by its name in `state_dict`."""
    return {
        full_name(prefix, _EXTRA_STATE): part
        for prefix, part in module.named_modules()
        if type(part).get_extra_state is not nn.Module.get_extra_state
    }


def _listed(names: list[str]) -> str:
    return ", ".join(names[:4]) + (f" and {len(names) - 4:,} more" if len(names) > 4 else "")
