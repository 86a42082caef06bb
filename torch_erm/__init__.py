"""Empirical risk minimisation for PyTorch."""

import importlib
import importlib.util
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch_erm.api import *  # noqa: F403
else:
    # Names load on first use, so that the command line can answer --help without torch.

    def __getattr__(name):
        if importlib.util.find_spec(f"{__name__}.{name}") is not None:
            return importlib.import_module(f"{__name__}.{name}")
        if name == "__all__" or not name.startswith("_"):
            public = vars(importlib.import_module(f"{__name__}.api"))
            if name in public:
                return globals().setdefault(name, public[name])
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__():
        return __getattr__("__all__")
