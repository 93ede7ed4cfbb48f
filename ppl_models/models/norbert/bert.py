"""NoRBERT: a GMVAE inside one layer of BERT, or on top of the last (section 4.2)."""

from collections.abc import Callable
from typing import Literal

import torch
from torch import Tensor, nn
from transformers import AutoModelForMaskedLM

from ppl_models.errors import InputError
from ppl_models.models.gmvae.config import LayerOutput
from ppl_models.models.gmvae.layer import StochasticLayer
from ppl_models.models.gmvae.record import weights_below
from ppl_models.models.gmvae.tap import Place
from ppl_models.models.norbert.batch import MaskedBatch, MaskingTokenizer
from ppl_models.models.norbert.config import (
    ImputerConfig,
    ImputerTrainConfig,
    MaskEvalConfig,
    NoRBERTConfig,
)
from ppl_models.models.norbert.imputer import new_pair
from ppl_models.models.norbert.model import ImputerModel
from ppl_models.run.config import ModelSettings
from ppl_models.text.checkpoints import context_length
from ppl_models.text.config import DEFAULT_BERT
from ppl_models.text.pretrained import Pretrained, Source

_USUAL = NoRBERTConfig.model_construct()


class NoRBERT(ImputerModel):
    """BERT with a GMVAE as a stochastic layer. It fills masks, and its guide is None.

    Args:
        encoder: The hub name or folder of a BERT, RoBERTa or DistilBERT.
        layer: The one that holds the GMVAE: a number from 1, "top", or "none" for the baseline.
        replaces: For a numbered layer, "feed-forward" gives the reconstruction to that block alone,
            and is the default. With "residual" the residual connection gets it too.
        dropout: In the network, while it trains.
        output: What the layer gives, as for `Layer`.
        preset, z_dim, w_dim, components, hidden, depth, gmvae_dropout, noise_variance: As for
            `GMVAE`.

    Examples:
        >>> ppl.fit(ppl.NoRBERT(layer="top", components=2), None, corpus, steps=1)
        <Run of norbert with no guide>
    """

    kind = "norbert"
    settings = ModelSettings(
        NoRBERTConfig,
        ImputerTrainConfig,
        MaskEvalConfig,
        default_guide="",
        changeable=(*ImputerConfig.model_fields, "replaces"),
    )

    def __init__(
        self,
        encoder: Source = DEFAULT_BERT,
        *,
        layer: int | Literal["top", "none"] = _USUAL.layer,
        replaces: Literal["feed-forward", "residual"] | None = None,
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
        parsed = NoRBERTConfig.of(
            encoder=encoder,
            layer=layer,
            replaces=replaces,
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
        network = MaskedLM(parsed.encoder, parsed.dropout)
        super().__init__(network, MaskingTokenizer(network.tokenizer, network.context), parsed)

    def weights_below(self, batch: MaskedBatch) -> list[nn.Parameter]:
        assert self.layer is not None
        names = weights_below(self.network, self.layer.place, batch, self.states)
        return [self.network.get_parameter(name) for name in names]

    def layer_tokens(self, batch: MaskedBatch) -> Tensor:
        return batch.inputs[batch.attention_mask]

    def _new_layer(self, options: NoRBERTConfig) -> StochasticLayer:
        place = self.network.place_for(options.layer, options.replaces)
        pair = new_pair(options, self.network.width, narrow=place.side == "input")
        return StochasticLayer(*pair, place, options.output, straight_through=False)


# Where an attention block ends, after its residual, and the feed-forward block that it feeds: in
# BERT and RoBERTa, and in DistilBERT.
_FEEDS = {"attention.output.LayerNorm": "intermediate", "sa_layer_norm": "ffn"}


class MaskedLM(Pretrained):
    def __init__(self, source: Source, dropout: float) -> None:
        super().__init__(source, AutoModelForMaskedLM, dropout)
        self.require_all_weights()
        self.check_vocabulary(special=True)
        config = self.network.config
        self.width: int = config.hidden_size
        # RoBERTa's positions start after its padding id.
        positions = getattr(self.network.base_model.embeddings, "position_embeddings", None)
        unused = getattr(positions, "padding_idx", None)
        self.context = context_length(config) - (0 if unused is None else unused + 1)
        self._probe()

    @property
    def head(self) -> nn.Linear:
        return self.network.get_output_embeddings()

    def forward(self, input_ids: Tensor, attention_mask: Tensor, targets: object = None) -> Tensor:
        """[rows, positions] -> what the output layer would be given at each position."""
        taken = []

        def take_states(_: nn.Module, arguments: tuple[Tensor]) -> tuple[Tensor]:
            taken.append(arguments[0])
            return (arguments[0][:, :0],)  # it gets no positions, and so does no work

        with self.head.register_forward_pre_hook(take_states), self.autocast(input_ids.device):
            self.network(input_ids=input_ids, attention_mask=attention_mask)
        return taken[0].to(self.head.weight.dtype)

    def rewrite(
        self, input_ids: Tensor, attention_mask: Tensor, choose: Callable[[Tensor], Tensor]
    ) -> list[list[int]]:
        """A token for each but the first and last of a row. `choose` takes logits to tokens."""
        rows = zip(self(input_ids, attention_mask), attention_mask.sum(1), strict=True)
        return [choose(self.head(states[1 : length - 1])).tolist() for states, length in rows]

    def place_for(self, layer: int | str, replaces: str) -> Place:
        count = self.network.config.num_hidden_layers
        if isinstance(layer, int) and layer > count:
            raise InputError(f"layer is {layer}, and {self.source} has layers 1 to {count}.")
        names = [name for name, _ in self.named_modules() if name.endswith(tuple(_FEEDS))]
        if len(names) != count:
            raise InputError(
                f"The layers of {self.source} are not those of BERT, RoBERTa or DistilBERT. "
                "ppl.add_layer puts a GMVAE after any submodule that you name."
            )
        end = next(each for each in _FEEDS if names[0].endswith(each))
        if not isinstance(layer, int):
            return Place(names[-1].removesuffix(f".{end}"))
        if replaces == "residual":
            return Place(names[layer - 1])
        return Place(names[layer - 1].removesuffix(end) + _FEEDS[end], side="input")

    @torch.no_grad()
    def _probe(self) -> None:
        """Refuse a network that would give wrong numbers with no error."""
        tokens = torch.tensor([self.tokenizer("a").input_ids])
        own = self.eval().network(input_ids=tokens).logits
        ours = self.head(self(tokens, torch.ones_like(tokens)))
        self.train()
        if (ours - own).abs().max() > 1e-4 * own.abs().max():
            raise InputError(f"The logits of {self.source} are not those of its output layer.")
        if self.tokenizer.num_special_tokens_to_add() != 2:
            raise InputError(f"{self.source} does not put one special token at each end of a text.")
