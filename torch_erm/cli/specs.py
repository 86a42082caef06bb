"""The short names of models and losses, such as `poly:3` and `huber:1.5`."""

import math
import re
from dataclasses import dataclass

from torch_erm.cli.names import quoted, unknown

MODELS = ("affine", "poly:DEGREE", "relu:WIDTH", "package.module:Class")
BINARY_LOSSES = ("logistic", "hinge", "squared_hinge", "exponential", "ramp")
_CLASS_LOSSES = ("cross_entropy", *BINARY_LOSSES)
_DEFAULT_SETTINGS = {"huber": 1.0, "pinball": 0.5}
LOSSES = ("squared", "absolute", *_DEFAULT_SETTINGS, "poisson", *_CLASS_LOSSES)


@dataclass(frozen=True)
class ModelSpec:
    text: str
    family: str
    """`affine`, `poly`, `relu`, or `own` for a user's class."""
    sizes: tuple[int, ...] = ()

    @classmethod
    def parse(cls, text: str) -> "ModelSpec":
        if text == "affine":
            return cls(text, text)
        if re.fullmatch(r"poly:[0-9]{1,9}|relu:[1-9][0-9]{0,8}(,[1-9][0-9]{0,8})*", text):
            family, _, sizes = text.partition(":")
            return cls(text, family, tuple(map(int, sizes.split(","))))
        module, _, name = text.partition(":")
        if name.isidentifier() and all(map(str.isidentifier, module.split("."))):
            return cls(text, "own")
        raise ValueError(
            f"no model {quoted(text)}; write affine, poly:3, relu:4, relu:16,16 or "
            "package.module:Class"
        )


@dataclass(frozen=True)
class LossSpec:
    text: str
    name: str
    setting: float | None = None

    @classmethod
    def parse(cls, text: str) -> "LossSpec":
        name, _, given = text.replace("-", "_", text.partition(":")[0].count("-")).partition(":")
        if name not in LOSSES:
            raise ValueError(unknown("loss", name, LOSSES))
        if not given:
            return cls(name, name, _DEFAULT_SETTINGS.get(name))
        if name not in _DEFAULT_SETTINGS:
            raise ValueError(f"the {name} loss takes no setting")
        if not 0 < float(given) < (1 if name == "pinball" else math.inf):
            raise ValueError(f"{given} is out of range for {name}")
        return cls(f"{name}:{given}", name, float(given))

    @property
    def classifies(self) -> bool:
        return self.name in _CLASS_LOSSES
