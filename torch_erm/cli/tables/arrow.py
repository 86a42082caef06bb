"""Apache Arrow, which holds the cells of every kind of file."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from torch_erm.extras import require

pa = require("pyarrow", "tables")
pc = require("pyarrow.compute", "tables")


def matches(cells: Any, pattern: str) -> NDArray[np.bool_]:
    """Which cells match from end to end. Null ones do not."""
    return pc.match_substring_regex(cells, f"^(?:{pattern})$").fill_null(False).to_numpy()
