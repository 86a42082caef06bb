"""TensorBoard logs, pictures and the progress bar."""

from torch_erm.reporting.tensorboard import log_sweep

__all__ = ["log_sweep"]
