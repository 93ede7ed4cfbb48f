"""A masked language model of transformers, whose output layer runs only where it is needed."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from transformers import AutoModelForMaskedLM

from ppl_models.errors import InputError
from ppl_models.nets.checkpoints import context_length
from ppl_models.nets.precision import autocast
from ppl_models.nets.pretrained import Pretrained, Source

# Where an attention block ends, after its residual: in BERT and RoBERTa, and in DistilBERT.
_AFTER_ATTENTION = ("attention.output.LayerNorm", "sa_layer_norm")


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

        with self.head.register_forward_pre_hook(take_states), autocast(input_ids.device):
            self.network(input_ids=input_ids, attention_mask=attention_mask)
        return taken[0].to(self.head.weight.dtype)

    def rewrite(
        self, input_ids: Tensor, attention_mask: Tensor, choose: Callable[[Tensor], Tensor]
    ) -> list[list[int]]:
        """A token for each but the first and last of a row. `choose` takes logits to tokens."""
        rows = zip(self(input_ids, attention_mask), attention_mask.sum(1), strict=True)
        return [choose(self.head(states[1 : length - 1])).tolist() for states, length in rows]

    def submodule_for(self, layer: int | str) -> str:
        """The name of what ends this layer's attention block, or for "top" of the last layer."""
        count = self.network.config.num_hidden_layers
        if isinstance(layer, int) and layer > count:
            raise InputError(f"layer is {layer}, and {self.source} has layers 1 to {count}.")
        names = [name for name, _ in self.named_modules() if name.endswith(_AFTER_ATTENTION)]
        if len(names) != count:
            raise InputError(
                f"The layers of {self.source} are not those of BERT, RoBERTa or DistilBERT. "
                "ppl.add_layer puts a GMVAE after any submodule that you name."
            )
        if isinstance(layer, int):
            return names[layer - 1]
        return names[-1].removesuffix(_AFTER_ATTENTION[0]).removesuffix(_AFTER_ATTENTION[1])[:-1]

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
