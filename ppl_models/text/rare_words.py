"""On a small corpus, a rare word's vector would learn the few documents that hold it by heart.

So it starts from what the decoder knows of that word, and the first stage leaves it there.
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from ppl_models.text.lexicon import Lexicon, WordTable

_RIDGE = 10.0


def rare_tokens(documents: Iterable[np.ndarray], count: int, vocabulary: int) -> Tensor:
    """[vocabulary]: those in under 100 of 1,000 documents, 20 of 5,000, or 4 of 25,000.

    The more documents there are, the smaller is the share of each that such words make up.
    """
    in_documents = np.zeros(vocabulary, dtype=int)
    for tokens in documents:
        in_documents[tokens] += 1  # once for a token, however often it occurs
    return torch.from_numpy(in_documents < min(count / 10, 100_000 / count))


def from_embeddings(lexicon: Lexicon, embeddings: Tensor, is_rare: Tensor) -> Lexicon:
    """With each rare token's vector predicted from its embedding, by ridge regression on all."""
    tokens = lexicon.rows.nonzero()[:, 0]
    if not is_rare[tokens].any():
        return lexicon
    rows, known = lexicon.rows[tokens], embeddings.detach().cpu()[tokens].float()
    known, own = normalize(known - known.mean(0)), normalize(lexicon.vectors[rows])
    gram = known.T @ known + _RIDGE * torch.eye(known.shape[1], device="cpu")
    predicted = own.mean(0) + known @ torch.linalg.solve(gram, known.T @ (own - own.mean(0)))
    vectors = lexicon.vectors.clone()
    vectors[rows] = torch.where(is_rare[tokens, None], predicted, own)
    return Lexicon(lexicon.rows, vectors)


class HeldRows:
    """The rows of these tables that belong to rare tokens."""

    def __init__(self, tables: Sequence[WordTable], is_rare: Tensor) -> None:
        self.masks = {}
        for table in tables:
            rows = table.rows[is_rare.to(table.rows.device)]
            if len(rows := rows[rows > 0]):
                self.masks[table.weight] = torch.ones_like(table.weight[:, :1]).index_fill(
                    0, rows, 0
                )

    @contextmanager
    def without_gradient(self) -> Iterator[None]:
        with ExitStack() as stack:
            for weight, mask in self.masks.items():
                if weight.requires_grad:
                    stack.enter_context(weight.register_hook(mask.mul))
            yield
