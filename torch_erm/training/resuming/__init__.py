"""Checkpoints: saving a fit as it runs, so that the same call can continue it."""
