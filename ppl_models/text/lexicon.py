"""A corpus's commonest tokens, and tables that have a vector for each of them."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import linear, normalize

from ppl_models.infer.precision import LargeNetwork

_MOST_WORDS = 12_000
_LEAST_DOCUMENTS = 3  # a rarer token's vector could only learn its documents by heart
_SVD_DOCUMENTS = 10_000


class Lexicon(NamedTuple):
    rows: Tensor  # [vocabulary]: each token's row. All the rare ones share row 0.
    vectors: Tensor  # [rows, dimensions]: alike for tokens that occur in the same documents


class WordTable(LargeNetwork):
    """Until it is started from a corpus, it takes the lowest ids for the commonest tokens."""

    rows: Tensor

    def __init__(self, vocabulary: int, width: int, scale: float) -> None:
        super().__init__()
        self.scale = scale
        self.register_buffer("rows", _lowest_ids(vocabulary).to(torch.get_default_device()))
        self.weight = nn.Parameter(
            torch.randn(min(vocabulary, _MOST_WORDS) + 1, width) * scale / width**0.5
        )

    def tilts(self, plans: Tensor, rows: Tensor) -> Tensor:
        with self.autocast(plans.device):
            return linear(plans, self.weight.index_select(0, rows))

    @property
    def is_started(self) -> bool:
        return not torch.equal(self.rows.cpu(), _lowest_ids(len(self.rows)))

    @property
    def has_room(self) -> bool:
        return int(self.rows.max()) + 1 < len(self.weight)

    @torch.no_grad()
    def add_words(self, lexicon: Lexicon) -> None:
        """Give its free rows to the lexicon's commonest tokens that have none."""
        first, theirs = int(self.rows.max()) + 1, lexicon.rows.cpu()
        tokens = ((theirs > 0) & (self.rows.cpu() == 0)).nonzero()[:, 0]
        tokens = tokens[theirs[tokens].argsort()][: len(self.weight) - first]
        vectors = normalize(lexicon.vectors[theirs[tokens], : self.weight.shape[1]])
        self.rows[tokens] = torch.arange(first, first + len(tokens), device=self.rows.device)
        self.weight[first : first + len(tokens), : vectors.shape[1]] = self.scale * vectors

    @torch.no_grad()
    def start_from(self, lexicon: Lexicon) -> None:
        vectors = normalize(lexicon.vectors[:, : self.weight.shape[1]])
        self.rows.copy_(lexicon.rows)
        self.weight[: len(vectors), : vectors.shape[1]] = self.scale * vectors


def _lowest_ids(vocabulary: int) -> Tensor:
    rows = torch.arange(1, vocabulary + 1, device="cpu")
    return rows.masked_fill(rows > _MOST_WORDS, 0)


def make_lexicon(
    documents: Iterable[np.ndarray], count: int, vocabulary: int, dimensions: int
) -> Lexicon:
    """The vectors are from a truncated SVD of the documents' TF-IDF matrix."""
    in_documents, spaced, stride = np.zeros(vocabulary, dtype=int), [], -(-count // _SVD_DOCUMENTS)
    for number, tokens in enumerate(documents):
        in_documents[tokens] += 1  # once for a token, however often it occurs
        if number % stride == 0:
            spaced.append(tokens)
    common = np.argsort(-in_documents, kind="stable")[:_MOST_WORDS]
    common = common[in_documents[common] >= _LEAST_DOCUMENTS]
    rows = np.zeros(vocabulary, dtype=np.int64)
    rows[common] = np.arange(1, len(common) + 1)
    idf = np.concatenate([[0], np.log(count / in_documents[common])])

    cells, values = [], []
    for number, tokens in enumerate(spaced):
        present, counts = np.unique(rows[tokens], return_counts=True)
        weights = (1 + np.log(counts)) * idf[present]
        cells.append(np.stack([np.full_like(present, number), present]))
        values.append(weights / max(float(np.linalg.norm(weights)), 1e-12))
    with torch.sparse.check_sparse_tensor_invariants():  # torch 2.11 warns unless it is told
        tf_idf = torch.sparse_coo_tensor(
            torch.from_numpy(np.concatenate(cells, 1)),
            torch.from_numpy(np.concatenate(values)).float(),
            (len(spaced), len(idf)),
        )
        _, sizes, directions = torch.svd_lowrank(tf_idf, q=min(dimensions, *tf_idf.shape))
    return Lexicon(torch.from_numpy(rows), directions * sizes)
