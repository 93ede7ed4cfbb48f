"""NoRBERT: a GMVAE inside one layer of BERT, or on top of the last (section 4.2)."""

from typing import Any

from torch import Tensor, nn

from ppl_models.data.holes import Holes, HoleTokenizer
from ppl_models.models.options import DEFAULT_BERT, NoRBERTOptions
from ppl_models.nets.masked_lm import MaskedLM
from ppl_models.nets.pretrained import Source
from ppl_models.regularize.imputer import Imputer, new_pair
from ppl_models.regularize.layer import StochasticLayer
from ppl_models.regularize.record import weights_below
from ppl_models.regularize.tap import Place


class NoRBERT(Imputer):
    """encoder: the hub name or folder of a BERT, RoBERTa or DistilBERT.

    options: `layer` (a number from 1, "top", or "none" for the baseline), `dropout`, `output`,
        and those of `GMVAE`.
    """

    kind = "norbert"
    settings = NoRBERTOptions

    def __init__(self, encoder: Source = DEFAULT_BERT, **options: Any) -> None:
        parsed = NoRBERTOptions.parse({"encoder": encoder, **options})
        network = MaskedLM(parsed.encoder, parsed.dropout)
        super().__init__(network, HoleTokenizer(network.tokenizer, network.context), parsed)

    def weights_below(self, batch: Holes) -> list[nn.Parameter]:
        assert self.layer is not None
        names = weights_below(self.network, self.layer.place.at, batch, self.states)
        return [self.network.get_parameter(name) for name in names]

    def layer_tokens(self, batch: Holes) -> Tensor:
        return batch.inputs[batch.attention_mask]

    def _new_layer(self, options: NoRBERTOptions) -> StochasticLayer:
        place, pair = (
            Place(self.network.submodule_for(options.layer)),
            new_pair(options, self.network.width),
        )
        return StochasticLayer(*pair, place, options.output, straight_through=False)
