"""Variational guides, one a file. This folder installs as `ppl_models.guides`."""

from .amortized import Amortized
from .base import EncoderGuide
from .document import DocumentGuide
from .exact import Exact
from .flow import Flow
from .gmvae import GMVAEGuide
from .iterative import Iterative
from .laplace import Laplace
from .low_rank import LowRank
from .mean_field import MeanField
from .structured import Structured
from .top_down import TopDown

__all__ = [
    "Amortized",
    "DocumentGuide",
    "EncoderGuide",
    "Exact",
    "Flow",
    "GMVAEGuide",
    "Iterative",
    "Laplace",
    "LowRank",
    "MeanField",
    "Structured",
    "TopDown",
]
