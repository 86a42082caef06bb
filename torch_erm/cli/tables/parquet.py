"""Parquet files."""

from pathlib import Path

import numpy as np

from torch_erm.cli.names import tidy
from torch_erm.cli.tables.arrow import pa
from torch_erm.cli.tables.reading import Reading, check_size
from torch_erm.cli.tables.table import Table
from torch_erm.extras import require


def read_parquet(path: Path, reading: Reading) -> Table:
    try:
        with require("pyarrow.parquet", "tables").ParquetFile(path) as file:
            check_size(file.metadata.num_rows, len(file.schema_arrow))
            found = file.read()
    except (pa.ArrowException, OSError) as error:
        raise ValueError(f"it is not a readable Parquet file ({error})") from error
    names = [tidy(name) for name in found.column_names]
    return Table(names, found.columns, np.arange(1, found.num_rows + 1), reading.decimal)
