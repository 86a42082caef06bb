"""From a 1,000,000 × 50 CSV file to a fit, against pandas with scikit-learn.

Each side is a whole process, so imports count. Both hold out a fifth of the rows and report train
and test risk; `torch-erm` also writes its logs and its model.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
from pyarrow import csv

from scripts.benchmarks.measure import report

ROOT = Path(__file__).resolve().parents[2]
ROWS, COLUMNS = 1_000_000, 50

PEER = """
import json, sys
import pandas as pd
from sklearn import linear_model, metrics, model_selection

path, engine, estimator = sys.argv[1:]
x = pd.read_csv(path, engine=engine)
y = x.pop("y")
x, x_test, y, y_test = model_selection.train_test_split(x, y, test_size=0.2, random_state=0)
model = eval(f"linear_model.{estimator}").fit(x, y)
train = metrics.mean_squared_error(y, model.predict(x))
test = metrics.mean_squared_error(y_test, model.predict(x_test))
print(json.dumps({"train_risk": train, "test_risk": test}))
"""
PEER_SETTINGS = [("c", "LinearRegression()"), ("pyarrow", "Ridge(1e-9, copy_X=False)")]
"""The defaults, and the fastest settings."""

# A child's own peak: the usual accounting would include the parent's memory before the exec.
PEAK = """
import atexit, re, sys
atexit.register(lambda: print(re.search(r"VmHWM:\\s+(\\d+)", open("/proc/self/status").read())[1]))
"""
OURS = "from torch_erm.cli import main; sys.exit(main())"


def write_table(path):
    generator, names = np.random.default_rng(0), [*(f"x{i}" for i in range(COLUMNS)), "y"]
    weights = generator.normal(size=COLUMNS)
    with csv.CSVWriter(path, pa.schema(dict.fromkeys(names, pa.float64()))) as writer:
        for _ in range(ROWS // 50_000):
            x = generator.normal(size=(COLUMNS, 50_000))
            y = weights @ x + generator.normal(size=50_000)
            writer.write(pa.table([*x.round(6), y.round(6)], names))


def run(code, arguments, folder, repeats=2):
    """The least seconds, the peak megabytes and the train risk of a new process."""
    command, seconds = [sys.executable, "-c", PEAK + code, *map(str, arguments)], []
    # As in an installed package, the first run leaves byte code for the second.
    environment = os.environ | {"PYTHONPATH": str(ROOT), "PYTHONDONTWRITEBYTECODE": ""}
    for _ in range(repeats):
        began = time.perf_counter()
        output = subprocess.check_output(command, cwd=folder, env=environment, text=True)
        seconds.append(time.perf_counter() - began)
    answer, peak = output.splitlines()
    return min(seconds), int(peak) / 1e3, json.loads(answer)["train_risk"]


def main():
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "table.csv")
        write_table(path)
        ours, memory, risk = run(OURS, ["fit", path, "--target", "y", "--json"], folder)
        for engine, estimator in PEER_SETTINGS:
            peer, peer_memory, peer_risk = run(PEER, [path, engine, estimator], folder)
            report(
                f"{ROWS:,} × {COLUMNS} CSV to a fit",
                ours,
                f"pandas ({engine} engine) and {estimator}",
                peer,
                2,
                f"{memory:.0f} MB against {peer_memory:.0f} MB"
                f"{'' if memory < peer_memory else ', MISSED'}; "
                f"train risk {risk:.4f} against {peer_risk:.4f}",
            )
