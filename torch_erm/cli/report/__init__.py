"""One self-contained HTML page about a fit."""

from torch_erm.cli.report.sections import page

__all__ = ["page"]
