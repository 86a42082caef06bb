import json
import shlex
import sys

import numpy as np
import pandas as pd
import pytest

from torch_erm.cli import main


class CommandLine:
    """Runs commands in this process. `errors` is the last one's standard error."""

    def __init__(self, capsys, folder):
        self.capsys, self.folder, self.errors = capsys, folder, ""

    def _run(self, line, *more):
        self.capsys.readouterr()
        try:
            status = main([*shlex.split(line), *map(str, more)])
        except SystemExit as stop:
            status = stop.code
        output, self.errors = self.capsys.readouterr()
        return status, output

    def __call__(self, line, *more):
        status, output = self._run(line, *more)
        assert status == 0, self.errors
        return output

    def json(self, line, *more):
        return json.loads(self(line, *more, "--json"))

    def refusal(self, line, *more):
        """The one line of an error, after which the folder is as it was."""
        before = self._files()
        status, output = self._run(line, *more)
        assert status
        assert output == ""
        (message,) = self.errors.splitlines()
        assert message.startswith("torch-erm: error: ")
        assert self._files() == before
        return message

    def _files(self):
        return {path: path.is_file() and path.read_bytes() for path in self.folder.rglob("*")}


@pytest.fixture
def cli(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    return CommandLine(capsys, tmp_path)


@pytest.fixture
def houses(tmp_path):
    """Written to houses.csv. It has an identifier, text, empty cells and a marked split."""
    generator, rows = np.random.default_rng(0), 60
    frame = pd.DataFrame(
        {
            "id": 101 + np.arange(rows),
            "area": generator.uniform(40, 200, rows).round(1),
            "rooms": generator.integers(1, 7, rows),
            "town": generator.choice(["New York", "Oslo", "Zürich"], rows),
            "part": ["train"] * 45 + ["test"] * 15,
        }
    )
    noise = generator.normal(0, 9, rows)
    frame["price"] = (2 * frame.area + 5 * frame.rooms + 30 * (frame.town == "Oslo") + noise).round(
        2
    )
    frame.loc[[3, 9, 50], "area"] = np.nan
    frame.loc[[4, 52], "town"] = None
    frame.to_csv(tmp_path / "houses.csv", index=False)
    return frame
