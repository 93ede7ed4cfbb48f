"""Variational guides, one a file. This folder installs as `ppl_models.guides`."""

from .mean_field import MeanField

__all__ = ["MeanField"]
