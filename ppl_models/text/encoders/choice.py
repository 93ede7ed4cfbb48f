"""Each of the encoders that a guide can ask for by name."""

from ppl_models.text.encoders.bag import BagEncoder
from ppl_models.text.encoders.evidence import EvidenceEncoder
from ppl_models.text.encoders.hierarchical import Encoder, FlatEncoder, HierarchicalEncoder
from ppl_models.text.encoders.summary import Summary, SummaryConvolution, SummaryTransformer
from ppl_models.text.encoders.words import PretrainedWords, ScratchWords
from ppl_models.text.lexicon import WordTable

_SUMMARIES: dict[str, Summary] = {"scratch": SummaryTransformer, "cnn": SummaryConvolution}
BAGS = ("bag", "evidence")
OWN_ENCODERS = (*BAGS, "flat", *_SUMMARIES)


def build_encoder(
    name: str,
    vocabulary: int,
    width: int,
    layers: int,
    look_ahead: bool,
    topics: WordTable | None = None,
) -> Encoder:
    """`name` is one of `OWN_ENCODERS`, or a pretrained encoder's for the word level.

    `topics` has the model's own word vectors, if it has any.
    """
    if name == "evidence":
        return EvidenceEncoder(vocabulary, width, layers, look_ahead, topics)
    if name == "bag":
        return BagEncoder(vocabulary, width, layers, look_ahead)
    if name == "flat":
        return FlatEncoder(vocabulary, width, layers)
    if name in _SUMMARIES:
        words = ScratchWords(vocabulary, width, layers, _SUMMARIES[name])
        return HierarchicalEncoder(words, width, layers, look_ahead, _SUMMARIES[name])
    return HierarchicalEncoder(PretrainedWords(name), width, layers, look_ahead)
