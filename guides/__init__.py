"""Variational guides, one a file. This folder installs as `ppl_models.guides`."""

from .base import EncoderGuide
from .document import DocumentGuide
from .exact import Exact
from .flow import Flow
from .gmvae import GMVAEGuide
from .laplace import Laplace
from .low_rank import LowRank
from .mean_field import MeanField
from .structured import Structured
from .top_down import TopDown

__all__ = [
    "DocumentGuide",
    "EncoderGuide",
    "Exact",
    "Flow",
    "GMVAEGuide",
    "Laplace",
    "LowRank",
    "MeanField",
    "Structured",
    "TopDown",
]
