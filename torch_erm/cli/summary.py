"""What every command that fits says about the table."""

from typing import TYPE_CHECKING, Any

from torch_erm.cli.examples import Examples
from torch_erm.cli.terminal import aligned, counted, printable

if TYPE_CHECKING:
    from torch_erm.studies.study import Study

_MOST_NAMES = 12


def by_remark(columns: dict[str, str], most: int = _MOST_NAMES) -> list[tuple[str, str]]:
    """Columns with the same remark, on one line."""
    groups: dict[str, list[str]] = {}
    for name, remark in columns.items():
        groups.setdefault(remark, []).append(name)
    return [
        (", ".join(names[:most]) + f" and {len(names) - most:,} more" * (len(names) > most), remark)
        for remark, names in groups.items()
    ]


def row_counts(examples: Examples) -> str:
    if examples.test is None:
        return counted(len(examples.train.y), "row")
    return f"{len(examples.train.y):,} training and {counted(len(examples.test.y), 'test row')}"


def table_lines(examples: Examples) -> list[str]:
    rows = [("target", f"{examples.recipe.target.name} ({examples.target_remark})")]
    for label, columns in [("used", examples.used), ("left out", examples.left_out)]:
        rows += [(label, f"{names} ({remark})") for names, remark in by_remark(columns)]
    rows += [("note", note) for note in examples.notes]
    return [f"{printable(examples.source)}: {row_counts(examples)}\n", *aligned(rows), "\n"]


def table_json(examples: Examples) -> dict[str, Any]:
    return {
        "target": examples.recipe.target.name,
        "classes": examples.recipe.target.labels,
        "loss": examples.recipe.target.loss,
        "used": examples.used,
        "left_out": examples.left_out,
        "notes": examples.notes,
    }


def study_lines(study: "Study", examples: Examples) -> list[str]:
    return [*table_lines(examples), *(f"{printable(line)}\n" for line in repr(study).split("\n"))]


def study_json(study: "Study", examples: Examples) -> dict[str, Any]:
    """Each entry of `status` is the commonest over the splits, or else a failure among them."""
    return {
        "status": [
            max(own, key=lambda status: (not status.converged, own.count(status))).name
            for own in study.status
        ],
        "status_counts": {status.name: count for status, count in study.status_counts.items()},
        "rows": len(examples.train.y),
        "log_dir": study.log_dir and str(study.log_dir),
    } | table_json(examples)
