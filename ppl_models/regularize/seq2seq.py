"""The NoRBERT paper's seq2seq models, with a GMVAE at one of three places (section 6)."""

from typing import Any

from torch import Tensor, nn

from ppl_models.data.corpus import Texts, as_corpus
from ppl_models.data.holes import Holes, HoleTokenizer
from ppl_models.data.vocabulary import commonest_words, word_tokenizer
from ppl_models.errors import InputError
from ppl_models.models.options import Seq2SeqOptions
from ppl_models.nets.seq2seq import EncoderDecoder
from ppl_models.regularize.imputer import Imputer, new_pair
from ppl_models.regularize.layer import StochasticLayer
from ppl_models.regularize.tap import Place

_CONTEXT = 512


class Seq2Seq(Imputer):
    """vocabulary: texts, such as the training corpus. The model knows their commonest words.

    options: `layer`, `attention`, `lstm_width`, `lstm_layers`, `dropout`, `output`, and those of
        `GMVAE`. The layer is "code" (section 6.1), "states" (6.2, option 1), "contexts" (option 2)
        or "none".
    """

    kind = "seq2seq"
    settings = Seq2SeqOptions

    def __init__(self, vocabulary: Texts, **options: Any) -> None:
        parsed = Seq2SeqOptions.parse(options)
        if not (words := commonest_words(as_corpus(vocabulary).texts)):
            raise InputError("There is no word to make a vocabulary of.")
        backend = word_tokenizer(words)
        sizes = (parsed.lstm_width, parsed.lstm_layers, parsed.dropout, parsed.attention)
        network = EncoderDecoder(len(backend), backend.eos_token_id, *sizes)
        super().__init__(network, HoleTokenizer(backend, _CONTEXT), parsed)
        self.options["vocabulary"] = words

    def weights_below(self, batch: Holes) -> list[nn.Parameter]:
        """The decoder trains on, though its states are what the layer is given (appendix C.3)."""
        return list(self.network.encoder.parameters())

    def layer_tokens(self, batch: Holes) -> Tensor | None:
        """Those that the decoder is about to write."""
        if self.network.stepwise:
            return batch.targets.T[batch.attention_mask.T]
        return None if self.options["layer"] == "code" else batch.targets[batch.attention_mask]

    def _new_layer(self, options: Seq2SeqOptions) -> StochasticLayer:
        width, is_code = options.lstm_width, options.layer == "code"
        if options.layer == "states":  # conditional on the state before, as model B
            place, pair = Place("states", "mask", "condition"), new_pair(options, width, width)
        else:
            dim = width * options.lstm_layers if is_code else width
            place, pair = Place(options.layer, "mask"), new_pair(options, dim)
        return StochasticLayer(*pair, place, options.output, straight_through=not is_code)

    def _place(self, options: Any) -> None:
        self.network.stepwise = options.layer == "states"
        super()._place(options)
