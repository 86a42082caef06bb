import re
import sys
from pathlib import Path

from torch_erm.cli import arguments

PAGE = (Path(__file__).resolve().parents[2] / "docs/command-line.md").read_text()


def blocks(language):
    return re.findall(rf"```{language}\n(.*?)```", PAGE, re.DOTALL)


def test_the_commands_run_and_print_what_is_shown(cli):
    table, module = blocks("python")
    exec(table, {})
    Path("my_models.py").write_text(module)
    lines = "".join(blocks("sh")).splitlines()
    output = "".join(cli(line.removeprefix("torch-erm ")) for line in lines)
    del sys.modules["my_models"]
    assert blocks("text")
    for shown in blocks("text"):
        assert shown in output


def test_every_option_is_described():
    options = re.findall(r'"(--[a-z0-9-]+)"', Path(arguments.__file__).read_text())
    assert [option for option in options if option not in PAGE] == []
