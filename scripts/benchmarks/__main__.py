"""Run every benchmark, or those named: `make bench ONLY="least_squares relu"`."""

import importlib
import platform
import sys
from pathlib import Path

import torch

NAMES = sorted(
    path.stem for path in Path(__file__).parent.glob("[a-z]*.py") if "def main" in path.read_text()
)

if __name__ == "__main__":
    print(f"PyTorch {torch.__version__}, {platform.machine()}, {torch.get_num_threads()} threads")
    for name in sys.argv[1:] or NAMES:
        print(f"\n{name}", flush=True)
        importlib.import_module(f"scripts.benchmarks.{name}").main()
