"""HTML in which every string is text, unless it was built here."""

import html
from collections.abc import Iterable, Sequence

from torch_erm.cli.terminal import printable

_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"
_STYLE = """
body { font: 16px/1.5 system-ui, sans-serif; color: #1c2430; background: #fff; margin: 0 }
main { max-width: 54rem; margin: auto; padding: 2rem 1rem 4rem; overflow-wrap: anywhere }
h1 { font-size: 1.7rem; margin: 0 }
h2 { font-size: 1.15rem; margin: 2.2rem 0 .4rem; border-bottom: 1px solid #d9dee5 }
img { display: block; max-width: 100%; margin-top: .6rem }
table { border-collapse: collapse; font-size: .9rem; font-variant-numeric: tabular-nums }
th, td { padding: .3rem .7rem; text-align: left; vertical-align: top; overflow-wrap: break-word }
th { font-weight: 600; color: #4d5866 }
tr + tr { border-top: 1px solid #e8ebef }
.aside { color: #5a6573; font-size: .9rem; margin: .4rem 0 }
.verdict { background: #eef3fa; border-left: 4px solid #1f77b4; padding: .8rem 1rem }
.warning { background: #fdf3e7; border-left: 4px solid #e07b00; padding: .8rem 1rem }
td:first-child { min-width: 4rem }
summary { color: #5a6573; font-size: .9rem; cursor: pointer }
.scroll { overflow-x: auto }
.counts td { text-align: right }
"""


class Markup(str):
    """A string that is already HTML."""


def tag(name: str, *children: str, **attributes: str) -> Markup:
    """`kind=` sets the class."""
    settings = "".join(
        f' {"class" if key == "kind" else key}="{html.escape(value)}"'
        for key, value in attributes.items()
    )
    inner = "".join(c if isinstance(c, Markup) else html.escape(printable(c)) for c in children)
    closing = "" if name in ("img", "meta") else f"{inner}</{name}>"
    return Markup(f"<{name}{settings}>{closing}")


def aside(text: str) -> Markup:
    return tag("p", text, kind="aside")


def table(heading: Sequence[str], rows: Iterable[Sequence[str]]) -> Markup:
    lines = [tag("tr", *(tag("td", cell) for cell in row)) for row in rows]
    return grid([tag("tr", *(tag("th", cell) for cell in heading)), *lines])


def grid(rows: Iterable[Markup], kind: str = "plain") -> Markup:
    return tag("div", tag("table", *rows, kind=kind), kind="scroll")


def document(title: str, *body: str) -> str:
    head = tag(
        "head",
        tag("meta", charset="utf-8"),
        tag("meta", **{"http-equiv": "Content-Security-Policy", "content": _POLICY}),
        Markup('<meta name="viewport" content="width=device-width, initial-scale=1">'),
        tag("title", title),
        tag("style", Markup(_STYLE)),
    )
    return f"<!DOCTYPE html>\n{tag('html', head, tag('body', tag('main', *body)), lang='en')}\n"
