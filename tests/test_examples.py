"""The scripts, and the code in the README and the manual, run as written."""

import re
import runpy
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[1]
SCRIPTS = [*ROOT.glob("scripts/*.py"), *ROOT.glob("scripts/studies/*.py")]
PAGES = [
    page
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]
    if "```python" in page.read_text()
]


@pytest.mark.parametrize("script", sorted(SCRIPTS), ids=lambda path: path.name)
def test_script(script, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    runpy.run_path(str(script), run_name="__main__")
    assert "risk" in capsys.readouterr().out
    assert list(tmp_path.glob("runs/**/*tfevents*"))


@pytest.mark.parametrize("page", sorted(PAGES), ids=lambda path: path.name)
def test_page(page, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    exec("\n".join(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)), {})
    assert capsys.readouterr().out
