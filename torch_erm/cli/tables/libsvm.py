"""LIBSVM files: on each line a label, then `index:value` pairs."""

import re
from pathlib import Path

import numpy as np

from torch_erm.cli.tables.arrow import pa
from torch_erm.cli.tables.reading import check_size
from torch_erm.cli.tables.table import Table
from torch_erm.extras import require

_START = re.compile(r"\s*[-+.\deE]+\s+(qid:\d+\s+)?\d+:[-+.\deE]+(\s+\d+:|\s*$)")


def is_libsvm(sample: list[str]) -> bool:
    lines = [line.partition("#")[0] for line in sample[:100]]
    lines = [line for line in lines if len(line.split(maxsplit=1)) > 1]
    return bool(lines) and _START.match(lines[0]) is not None


def read_libsvm(path: Path) -> Table:
    load = require("sklearn.datasets", "tables").load_svmlight_file
    try:
        # Indices stay as written, so that a feature has the same name in every file.
        x, y = load(str(path), zero_based=True)
    except (ValueError, OverflowError) as error:
        raise ValueError(f"it is not a valid LIBSVM file ({error})") from error
    used, columns = np.unique(x.indices, return_inverse=True)
    check_size(len(y), len(used))
    dense = np.zeros((len(used), len(y)))
    dense[columns, np.repeat(np.arange(len(y)), np.diff(x.indptr))] = x.data
    names = ["label", *(f"feature{index}" for index in used)]
    cells = [pa.chunked_array([values]) for values in (y, *dense)]
    return Table(names, cells, np.arange(1, len(y) + 1), sparse=True)
