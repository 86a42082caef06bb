"""A label coding as JSON."""

from typing import Any

import numpy as np

from torch_erm.data.labels import Coding

_NUMBERS = [f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)]
_DTYPES = {name: np.dtype(name) for name in (*_NUMBERS, "float16", "float32", "float64", "bool")}
_MOST_PADDING = 2**24


def coding_to_json(coding: Coding | None) -> dict[str, Any] | None:
    if coding is None:
        return None
    classes = coding.classes.tolist()
    dtype = {"U": "str", "S": "bytes"}.get(coding.classes.dtype.kind, coding.classes.dtype.name)
    if dtype == "bytes":
        classes = [label.decode("latin-1") for label in classes]
    elif dtype != "str" and dtype not in _DTYPES:
        raise TypeError(f"labels of dtype {dtype} cannot be saved; use numbers or strings")
    return {"classes": classes, "dtype": dtype, "signed": coding.signed}


def coding_from_json(saved: dict[str, Any] | None) -> Coding | None:
    if saved is None:
        return None
    classes, dtype = saved["classes"], saved["dtype"]
    if dtype in _DTYPES:
        return Coding(np.array(classes, _DTYPES[dtype]), saved["signed"])
    # An array pads every string to the longest.
    lengths = list(map(str.__len__, classes))
    if len(lengths) * max(lengths) > _MOST_PADDING + 100 * sum(lengths):
        raise ValueError("its labels are far too unequal in length")
    if dtype == "bytes":
        classes = [label.encode("latin-1") for label in classes]
    return Coding(np.array(classes), saved["signed"])
