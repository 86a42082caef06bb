"""Write docs/reference.md from the docstrings of the public names: `make reference`."""

import ast
import enum
import functools
import importlib
import inspect
import itertools
import re
import sys
import textwrap
from pathlib import Path

from torch_erm import api

PAGE = Path(__file__).resolve().parents[2] / "docs" / "reference.md"
WIDTH = 100
TOPICS = {
    "training": "Fitting",
    "hypotheses": "Hypothesis classes",
    "studies": "Studies of generalization",
    "capacity": "Capacity and bounds",
    "implicit": "Derivatives of the minimiser",
}
"""The heading for the top-level names that each subpackage defines."""
NAMESPACES = ["losses", "penalties", "solvers", "data", "estimates", "sklearn"]


def sections():
    """For each heading, the public objects by the name that a user writes."""
    found = {heading: {} for heading in [*TOPICS.values(), "Other names"]}
    for name in sorted(vars(api), key=str.lower):
        value = getattr(api, name)
        if not name.startswith("_") and is_own(value):
            heading = TOPICS.get(value.__module__.split(".")[1], "Other names")
            found[heading][f"erm.{name}"] = value
    listed = [value for names in found.values() for value in names.values()]
    for namespace in NAMESPACES:
        module = importlib.import_module(f"torch_erm.{namespace}")
        values = {
            f"{namespace}.{name}": getattr(module, name)
            for name in sorted(module.__all__, key=str.lower)
        }
        found[f"torch_erm.{namespace}"] = {
            name: value for name, value in values.items() if is_own(value) and value not in listed
        }
    return {heading: names for heading, names in found.items() if names}


def is_own(value):
    return getattr(value, "__module__", "").startswith("torch_erm.")


class Shown(str):
    """A default value, as a user would write it."""

    def __new__(cls, value):
        named = inspect.isclass(value) or inspect.isfunction(value)
        return super().__new__(cls, value.__name__ if named else repr(value))

    __repr__ = str.__str__


def parameters(function):
    """Names and defaults. Most annotations say less than the text beside them."""
    signature = inspect.signature(function)
    kept = [
        p.replace(annotation=p.empty, default=p.empty if p.default is p.empty else Shown(p.default))
        for p in signature.parameters.values()
        if p.name not in ("self", "cls")
    ]
    return str(inspect.Signature(kept))


def markdown(docstring):
    """Examples become code, and an `Args:` section a list."""
    blocks = []
    for block in re.split(r"\n\s*\n", inspect.cleandoc(docstring or "")):
        title, _, rest = block.partition("\n")
        if block.startswith(">>>"):
            block = f"```pycon\n{block}\n```"
        elif title == "Args:":
            items = re.split(r"\n(?=\S)", textwrap.dedent(rest))
            pairs = (" ".join(item.split()).partition(": ") for item in items)
            block = "\n".join(f"- `{names}`: {text}" for names, _, text in pairs)
        blocks.append(block)
    return "\n\n".join(blocks)


def fields(cls):
    """The attributes that a class declares or sets when made, with the strings that follow them."""
    body = ast.parse(textwrap.dedent(inspect.getsource(cls))).body[0].body
    declared = len(body)
    for node in list(body):
        if isinstance(node, ast.FunctionDef) and node.name == "__init__":
            body += [ast.Pass(), *node.body]
    for index, (node, after) in enumerate(itertools.pairwise([*body, None])):
        if not isinstance(node, ast.Assign | ast.AnnAssign):
            continue
        text = getattr(after.value, "value", "") if isinstance(after, ast.Expr) else ""
        target = node.target if isinstance(node, ast.AnnAssign) else node.targets[0]
        for name in map(ast.unparse, getattr(target, "elts", [target])):
            if (
                name.startswith("self.")
                if index >= declared
                else text or isinstance(node, ast.AnnAssign)
            ):
                yield name.removeprefix("self."), text


def members(cls):
    """What the class and its private bases offer. A public base has an entry of its own."""
    found = {}
    for owner in reversed(cls.__mro__):
        if not is_own(owner) or not (owner is cls or owner.__name__.startswith("_")):
            continue
        for name, text in fields(owner):
            if text or name not in found:
                found[name] = name, text
        for name, value in vars(owner).items():
            if isinstance(value, property | functools.cached_property):
                found[name] = name, inspect.getdoc(getattr(cls, name)) or ""
            elif inspect.isfunction(value) and (value.__doc__ or not overrides(owner, name)):
                found[name] = name + parameters(value), value.__doc__ or ""
    return [entry for name, entry in found.items() if not name.startswith("_")]


def overrides(cls, name):
    return any(hasattr(base, name) for base in cls.__bases__)


def is_made_by_users(cls):
    """Results are handed out, and enumerations and exceptions need no arguments explained."""
    package = cls.__module__.split(".")[1]
    is_result = package in TOPICS and package != "hypotheses"
    return not is_result and not issubclass(cls, enum.Enum | BaseException)


def entry(name, value):
    parts = [f"### {name}"]
    if inspect.isfunction(value) or (inspect.isclass(value) and is_made_by_users(value)):
        call = textwrap.fill(name + parameters(value), WIDTH, subsequent_indent="    ")
        parts.append(f"```py\n{call}\n```")
    parts.append(markdown(value.__doc__))
    if inspect.isclass(value):
        rows, bare = [], []
        for member, text in members(value):
            if prose := " ".join(re.split(r"\n\s*(?:>>>|Args:)", text)[0].split()):
                rows.append(f"- `{member}`: {prose}")
            elif not is_made_by_users(value):
                bare.append(f"`{member}`")
        parts.append("\n".join(rows + ["- " + ", ".join(bare)] * bool(bare)))
    return "\n\n".join(filter(None, parts))


def anchor(heading):
    return re.sub(r"[^\w-]", "", heading.lower().replace(" ", "-"))


def page():
    found = sections()
    index = [
        f"| [{heading}](#{anchor(heading)}) | "
        + ", ".join(f"[`{name.partition('.')[2]}`](#{anchor(name)})" for name in names)
        + " |"
        for heading, names in found.items()
    ]
    parts = [
        "# Reference",
        "`make reference` builds this page from the docstrings. `erm` is `torch_erm`.",
        "\n".join(["| Topic | Names |", "|---|---|", *index]),
    ]
    for heading, names in found.items():
        parts += [f"## {heading}", *itertools.starmap(entry, names.items())]
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    Path(sys.argv[1] if sys.argv[1:] else PAGE).write_text(page(), encoding="utf-8")
