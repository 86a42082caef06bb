"""Importing a library that only one of the package's extras installs."""

import importlib
from typing import Any


def require(module: str, extra: str) -> Any:
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"this needs {error.name}; install it with: pip install 'torch_erm[{extra}]'",
            name=error.name,
        ) from error
