"""What NoRBERT and seq2seq share: a network that fills holes, with a GMVAE in it or none."""

import copy
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, ClassVar, Self

import pyro
import torch
from torch import Tensor, nn

from ppl_models.data.batch import shuffled_groups
from ppl_models.data.corpus import Corpus, Texts, as_corpus
from ppl_models.data.document import Document
from ppl_models.data.holes import Holes, HoleTokenizer
from ppl_models.data.lengths import report_skipped
from ppl_models.data.options import Lengths
from ppl_models.data.rows import Rows
from ppl_models.errors import InputError
from ppl_models.guides import GMVAEGuide
from ppl_models.models.gmvae import GMVAE
from ppl_models.models.options import GMVAEOptions, ImputerOptions
from ppl_models.models.parameters import register
from ppl_models.nets.cross_entropy import target_log_probs
from ppl_models.nets.masks import places, put, take
from ppl_models.nets.precision import autocast
from ppl_models.regularize.layer import StochasticLayer
from ppl_models.regularize.record import each_output
from ppl_models.train.completed import Completed

Group = tuple[Sequence[Document], str, int]  # with a policy, and the seed of their holes


class Imputer(nn.Module):
    """A Pyro program with no latents, so its guide is None. The layer's GMVAE is a part of it."""

    kind: ClassVar[str]
    settings: ClassVar[type[ImputerOptions]]
    has_custom_parts = False
    last_trained_on = ()
    layer: StochasticLayer | None
    completed: Completed

    def __init__(self, network: Any, tokenizer: HoleTokenizer, options: ImputerOptions) -> None:
        super().__init__()
        self.network, self.tokenizer = network, tokenizer
        self.options: dict[str, Any] = {}
        self.trained_on: set[int] = set()  # documents' digests
        self._place(options)

    def forward(self, batch: Holes) -> None:
        """prod_j p(x_j | the text with its holes), over the scored positions"""
        register(self.network)
        at, head = places(batch.scored, batch.token_count), self.network.head
        states, targets = take(self.states(batch), at), take(batch.targets, at)
        with autocast(self.device):
            each = target_log_probs(states, head.weight, head.bias, targets)
        if torch.is_grad_enabled():
            self.trained_on.update(document.digest for document in batch.documents)
        with pyro.plate("documents", len(batch)):
            pyro.factor("tokens", put(each, at, batch.scored).sum(1))

    def states(self, batch: Holes) -> Tensor:
        return self.network(batch.inputs, batch.attention_mask, batch.targets)

    def with_layer(self, layer: int | str, **options: Any) -> Self:
        """A copy with this network's weights and a new layer, which `fit` has yet to fit.

        options: `output`, and those of `GMVAE`. The others stay, unless a `preset` sets them.
        """
        for name in options.keys() - ImputerOptions.model_fields.keys():
            raise InputError(f"{name} is not a setting of the layer.")
        anew = GMVAEOptions.model_fields if "preset" in options else ()
        kept = {name: self.options[name] for name in self.settings.model_fields if name not in anew}
        parsed = self.settings.parse({**kept, **options, "layer": layer})
        if self.layer is not None:
            self.layer.remove()  # so that the copy has no hook of the old layer's
        try:
            new = copy.deepcopy(self)
        finally:
            if self.layer is not None:
                self.layer.attach(self.network)
        new._place(parsed)
        new.completed = Completed.of(self).without("gmvae")
        return new

    @property
    def device(self) -> torch.device:
        return self.network.head.weight.device

    @property
    def has_active_layer(self) -> bool:
        return self.layer is not None and bool(self.layer.active)

    @contextmanager
    def giving(self, output: Any) -> Iterator[None]:
        """In this block the layer has this `output`, unless that is None."""
        if self.layer is None or output is None:
            yield
            return
        before, self.layer.output = self.layer.output, output
        try:
            yield
        finally:
            self.layer.output = before

    def layer_inputs(self, batches: Iterable[Holes], take: Callable[[Rows], object]) -> None:
        assert self.layer is not None
        once = self.layer.place.condition is None  # a recurrent layer runs at every position
        each_output(self.network, self.layer.place, batches, self.states, take, once)

    def layer_tokens(self, batch: Holes) -> Tensor | None:
        """The token of each vector that `layer_inputs` gives, or None if those are whole texts'."""
        raise NotImplementedError

    def keep(self, corpus: Texts, **lengths: int) -> Corpus:
        """The documents that this model can take. It warns of the others."""
        report_skipped(kept := self.fitting(corpus, Lengths.parse(lengths)))
        return kept

    def fitting(self, corpus: Texts, lengths: Lengths | None = None) -> Corpus:
        return self.tokenizer.fitting(as_corpus(corpus), lengths)

    def epoch(self, kept: Corpus, size: int, policy: str, seed: int) -> list[Group]:
        lengths = [len(self.tokenizer.tokens(document)) for document in kept]
        groups = shuffled_groups(lengths, size, seed)
        return [([kept[i] for i in group], policy, seed) for group in groups]

    def collate(self, group: Group) -> Holes:
        return self.tokenizer.punch(*group, self.device)

    def weights_below(self, batch: Holes) -> list[nn.Parameter]:
        """Those that stay as they are once the layer is in use."""
        raise NotImplementedError

    def _new_layer(self, options: Any) -> StochasticLayer:
        raise NotImplementedError

    def _place(self, options: ImputerOptions) -> None:
        self.options |= options.model_dump()
        self.layer = None if options.layer == "none" else self._new_layer(options)
        if self.layer is not None:
            self.layer.to(self.device).active.fill_(False)
            self.layer.attach(self.network)


def new_pair(options: ImputerOptions, dim: int, condition_dim: int = 0) -> tuple[GMVAE, Any]:
    own = options.model_dump(include=set(GMVAEOptions.model_fields))
    model = GMVAE(dim, condition_dim=condition_dim, **own)
    return model, GMVAEGuide(model)
