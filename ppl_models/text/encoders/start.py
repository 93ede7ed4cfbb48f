"""Start the paper's Transformer encoders as a bag of words. From nothing they are slow to teach."""

from collections.abc import Iterable, Sequence

import torch
from torch import nn
from torch.nn.functional import normalize

from ppl_models.text.encoders.hierarchical import FlatEncoder, HierarchicalEncoder
from ppl_models.text.encoders.summary import SummaryTransformer
from ppl_models.text.encoders.words import ScratchWords
from ppl_models.text.lexicon import Lexicon

LOUDNESS = 4.0  # of each number of an item, beside the 0.7 of its position's sinusoids


def embeddings_among(parts: Iterable[nn.Module]) -> list[nn.Embedding]:
    return [part.embedding for part in parts if isinstance(part, ScratchWords | FlatEncoder)]


@torch.no_grad()
def start_as_bags(parts: Sequence[nn.Module], lexicon: Lexicon) -> None:
    for embedding in embeddings_among(parts):
        width = embedding.embedding_dim
        vectors = normalize(lexicon.vectors[:, :width])
        vectors[0] = normalize(vectors.mean(0), dim=0)  # a rare token says nothing
        embedding.weight.zero_()[:, : vectors.shape[1]] = (
            LOUDNESS * width**0.5 * vectors[lexicon.rows]
        )
    for part in parts:
        if isinstance(part, SummaryTransformer):
            part.start_as_bag()
        if isinstance(part, HierarchicalEncoder) and isinstance(part.words, ScratchWords):
            nn.init.eye_(part.get_parameter("project.0.weight"))
