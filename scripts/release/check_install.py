"""Install the last commit as users do, and fit with it: `make check-install`.

A wheel and a git URL each go into a new environment outside the checkout.
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
ENVIRONMENT = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
TABLE = "x,y\n" + "".join(f"{x / 2},{x + 1}.0\n" for x in range(40))
FIT = """
import pathlib, sys
import torch_erm as erm

package = pathlib.Path(erm.__file__).parent
assert package.is_relative_to(sys.prefix) and (package / "py.typed").exists(), package
erm.fit(erm.Affine(1), erm.losses.squared, ([0, 1, 2], [1, 3, 5]), log_dir="runs/a").save("line")
assert abs(erm.load("line").predict([10]).item() - 21) < 1e-6
"""
ADAPTER = """
from torch_erm.sklearn import ERMRegressor

assert ERMRegressor().fit([[0], [1], [2]], [1, 3, 5]).score([[3], [4]], [7, 9]) > 0.999
"""


def run(*command, cwd, failing_with=None):
    """The command's output. It must succeed, or else fail with the message `failing_with`."""
    done = subprocess.run(command, cwd=cwd, env=ENVIRONMENT, text=True, capture_output=True)
    if not (
        done.returncode and failing_with in done.stderr if failing_with else not done.returncode
    ):
        shown = " ".join(map(str, command))
        sys.exit(f"unexpected outcome ({done.returncode}) of {shown}\n{done.stdout}{done.stderr}")
    return done.stdout


def check(source, folder):
    folder.mkdir()
    (folder / "line.csv").write_text(TABLE)
    run(sys.executable, "-m", "venv", "env", cwd=folder)
    python, script = folder / "env/bin/python", folder / "env/bin/torch-erm"
    install = python, "-m", "pip", "install", "--constraint", ROOT / "constraints.txt"
    fit = "fit", "line.csv", "--target", "y", "--model", "affine", "--json"

    run(*install, source, cwd=folder)
    run(python, "-c", FIT, cwd=folder)
    run(python, "-c", ADAPTER, cwd=folder, failing_with="torch_erm[sklearn]")
    run(script, *fit, cwd=folder, failing_with="torch_erm[tables]")

    run(*install, "torch_erm[tables]", cwd=folder)
    for command in ([script], [python, "-m", "torch_erm"]):
        found = json.loads(run(*command, *fit, cwd=folder))
        if not found["test_risk"] < 1e-12:
            sys.exit(f"the command line missed an exact line: {found}")

    run(*install, "torch_erm[sklearn]", cwd=folder)
    run(python, "-c", ADAPTER, cwd=folder)
    print(f"{folder.name}: installed, and fitted from Python and from the command line", flush=True)


def main():
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary).resolve()
        run("git", "clone", ROOT, "clone", cwd=folder)
        # This builds the wheel from a source archive, and so checks that too.
        run(sys.executable, "-m", "build", "--outdir", "dist", "clone", cwd=folder)
        (wheel,) = folder.glob("dist/*.whl")
        check(wheel.as_uri(), folder / "wheel")
        check(f"git+{(folder / 'clone').as_uri()}", folder / "git")


if __name__ == "__main__":
    main()
