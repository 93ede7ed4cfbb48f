"""The NoRBERT paper's seq2seq models, with a GMVAE at one of three places (section 6)."""

from collections import Counter
from collections.abc import Iterable
from typing import Any, Literal

from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers, processors
from torch import Tensor, nn
from transformers import PreTrainedTokenizerFast

from ppl_models.data.corpus import Corpus, Texts, as_corpus
from ppl_models.data.document import normalise
from ppl_models.errors import InputError
from ppl_models.models.gmvae.config import LayerOutput
from ppl_models.models.gmvae.layer import StochasticLayer
from ppl_models.models.gmvae.tap import Place
from ppl_models.models.norbert.batch import MaskedBatch, MaskingTokenizer
from ppl_models.models.norbert.config import (
    ImputerConfig,
    MaskEvalConfig,
    Seq2SeqConfig,
    Seq2SeqTrainConfig,
)
from ppl_models.models.norbert.imputer import new_pair
from ppl_models.models.norbert.lstm import EncoderDecoder
from ppl_models.models.norbert.model import ImputerModel
from ppl_models.run.config import ModelSettings

_CONTEXT = 512

_USUAL = Seq2SeqConfig.model_construct()


class Seq2Seq(ImputerModel):
    """An LSTM encoder and decoder with a GMVAE as a layer. It fills masks, and its guide is None.

    Args:
        vocabulary: Texts, such as the training corpus. The model knows their commonest words.
        layer: Where the GMVAE goes: "code" (section 6.1), "states" (6.2, option 1), "contexts"
            (option 2) or "none". By default "code", or with attention "contexts".
        attention: Whether to use Luong's global attention, which "states" and "contexts" need.
        aligned: Whether the attention starts on the source's same position, and the word there goes
            straight to the output. It then copies from the first step. On, except under "paper".
        lstm_width: That of the LSTMs and embeddings: 256, or 1,024 under "paper".
        lstm_layers: In the encoder, and in the decoder.
        dropout: In the network, while it trains.
        output: What the layer gives, as for `Layer`.
        preset, z_dim, w_dim, components, hidden, depth, gmvae_dropout, noise_variance: As for
            `GMVAE`.

    Examples:
        >>> ppl.Seq2Seq(corpus, attention=True).options["layer"]
        'contexts'
    """

    kind = "seq2seq"
    unknown_share = 0.02  # its vocabulary is the training texts', so they have none of their own
    settings = ModelSettings(
        Seq2SeqConfig,
        Seq2SeqTrainConfig,
        MaskEvalConfig,
        default_guide="",
        changeable=(*ImputerConfig.model_fields,),
    )

    def __init__(
        self,
        vocabulary: Texts,
        *,
        layer: Literal["code", "states", "contexts", "none"] | None = None,
        attention: bool | None = None,
        aligned: bool | None = None,
        lstm_width: int | None = None,
        lstm_layers: int = _USUAL.lstm_layers,
        dropout: float = _USUAL.dropout,
        output: LayerOutput = _USUAL.output,
        preset: Literal["pca", "paper"] = _USUAL.preset,
        z_dim: int | None = None,
        w_dim: int | None = None,
        components: int | None = None,
        hidden: int | None = None,
        depth: int | None = None,
        gmvae_dropout: float | None = None,
        noise_variance: float | None = None,
    ) -> None:
        parsed = Seq2SeqConfig.of(
            layer=layer,
            attention=attention,
            aligned=aligned,
            lstm_width=lstm_width,
            lstm_layers=lstm_layers,
            dropout=dropout,
            output=output,
            preset=preset,
            z_dim=z_dim,
            w_dim=w_dim,
            components=components,
            hidden=hidden,
            depth=depth,
            gmvae_dropout=gmvae_dropout,
            noise_variance=noise_variance,
        )
        if not (words := commonest_words(as_corpus(vocabulary).texts)):
            raise InputError("There is no word to make a vocabulary of.")
        backend = word_tokenizer(words)
        sizes = (parsed.lstm_width, parsed.lstm_layers, parsed.dropout, parsed.attention)
        network = EncoderDecoder(len(backend), backend.eos_token_id, *sizes)
        super().__init__(network, MaskingTokenizer(backend, _CONTEXT), parsed)
        self.options["vocabulary"] = words

    @classmethod
    def options_from(cls, data: Corpus) -> dict[str, Any]:
        return {"vocabulary": commonest_words(data.texts)}

    def weights_below(self, batch: MaskedBatch) -> list[nn.Parameter]:
        """The decoder trains on, though its states are what the layer is given (appendix C.3)."""
        return list(self.network.encoder.parameters())

    def layer_tokens(self, batch: MaskedBatch) -> Tensor | None:
        """Those that the decoder is about to write."""
        if self.network.stepwise:
            return batch.targets.T[batch.attention_mask.T]
        return None if self.options["layer"] == "code" else batch.targets[batch.attention_mask]

    def _new_layer(self, options: Seq2SeqConfig) -> StochasticLayer:
        width, is_code = options.lstm_width, options.layer == "code"
        if options.layer == "states":  # conditional on the state before, as model B
            place, pair = (
                Place("states", "mask", "condition"),
                new_pair(options, width, width, narrow=False),
            )
        else:
            dim = width * options.lstm_layers if is_code else width
            place, pair = Place(options.layer, "mask"), new_pair(options, dim, narrow=is_code)
        return StochasticLayer(*pair, place, options.output, straight_through=not is_code)

    def _place(self, options: Any) -> None:
        self.network.stepwise = options.layer == "states"
        self.network.aligned = options.aligned and options.attention
        super()._place(options)


_SPECIAL = {
    "pad_token": "[PAD]",
    "eos_token": "[END]",
    "unk_token": "[UNK]",
    "mask_token": "[MASK]",
}
MOST_WORDS = 30_000


def commonest_words(texts: Iterable[str]) -> list[str]:
    """In alphabetical order, so that the list, given as texts, gives itself again."""
    rules = _rules([])
    counts = Counter(
        word
        for text in texts
        for word, _ in rules.pre_tokenizer.pre_tokenize_str(rules.normalizer.normalize_str(text))
        if normalise(word) == word
    )
    return sorted(word for word, _ in counts.most_common(MOST_WORDS))


def word_tokenizer(words: list[str]) -> Any:
    return PreTrainedTokenizerFast(tokenizer_object=_rules(words), **_SPECIAL)


def _rules(words: list[str]) -> Any:
    numbers = {word: number for number, word in enumerate([*_SPECIAL.values(), *words])}
    rules: Any = Tokenizer(models.WordLevel(numbers, "[UNK]"))
    rules.normalizer = normalizers.Lowercase()
    word = Regex(r"\w+(?:['\u2019]\w+)*|[^\w\s]")
    rules.pre_tokenizer = pre_tokenizers.Split(word, "removed", invert=True)
    rules.post_processor = processors.TemplateProcessing(
        "$A [END]", special_tokens=[("[END]", numbers["[END]"])]
    )
    return rules
