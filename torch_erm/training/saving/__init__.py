"""Results in files. docs/saving.md specifies the format."""

from torch_erm.training.saving.result_file import load, save

__all__ = ["load", "save"]
