"""What NoRBERT and seq2seq share: a network that fills masks, with a GMVAE in it or none."""

import copy
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, ClassVar, Self, cast

import numpy as np
import pyro
import torch
from torch import Tensor, nn

from ppl_models.data.config import LengthConfig
from ppl_models.data.corpus import Corpus, Texts, as_corpus
from ppl_models.data.document import Document, blocks
from ppl_models.data.lengths import report_skipped
from ppl_models.data.seen import trained_on
from ppl_models.data.vectors import Rows
from ppl_models.errors import InputError
from ppl_models.guides import GMVAEGuide
from ppl_models.infer.mode import SelfRegistering
from ppl_models.models.gmvae.config import GMVAEConfig
from ppl_models.models.gmvae.density import LogDensity, log_density
from ppl_models.models.gmvae.layer import StochasticLayer
from ppl_models.models.gmvae.model import GMVAE
from ppl_models.models.gmvae.record import each_output
from ppl_models.models.norbert.batch import MaskedBatch, MaskedGroup, MaskingTokenizer
from ppl_models.models.norbert.config import ImputerConfig, MaskEvalConfig
from ppl_models.run.comparable import hashed
from ppl_models.run.config import ModelSettings
from ppl_models.text.decoders.cross_entropy import target_log_probs
from ppl_models.text.indexing import places, put, take
from ppl_models.train.loader import shuffled_groups

_WIDE = 0.99
_AT_ONCE = 32  # documents


class Imputer(SelfRegistering):
    """A Pyro program with no latents, so its guide is None. The layer's GMVAE is a part of it."""

    kind: ClassVar[str]
    settings: ClassVar[ModelSettings]
    unknown_share = 0.0  # of the tokens in training that are made unknown
    layer: StochasticLayer | None

    def __init__(self, network: Any, tokenizer: MaskingTokenizer, options: ImputerConfig) -> None:
        super().__init__()
        self.network, self.tokenizer = network, tokenizer
        self.options: dict[str, Any] = {}
        self._defaulted = type(options).model_fields.keys() - options.model_fields_set
        self._place(options)

    def forward(self, batch: MaskedBatch) -> None:
        """prod_j p(x_j | the masked text), over the scored positions"""
        at, head = places(batch.scored, batch.token_count), self.network.head
        states, targets = take(self.states(batch), at), take(batch.targets, at)
        with self.network.autocast(self.device):
            each = target_log_probs(states, head.weight, head.bias, targets)
        with pyro.plate("documents", len(batch)):
            pyro.factor("tokens", put(each, at, batch.scored).sum(1))

    def states(self, batch: MaskedBatch) -> Tensor:
        return self.network(batch.inputs, batch.attention_mask, batch.targets)

    def with_layer(self, layer: int | str, **options: Any) -> Self:
        """A copy with this network's weights and a new layer, which `fit` has yet to fit.

        If the network has trained already, give `fit` `first_steps=0`.

        Args:
            layer: Where it goes, as for the constructor.
            options: `output`, `replaces` and the arguments of `GMVAE`. The others stay as they are,
                unless a `preset` sets them.

        Examples:
            >>> ppl.Seq2Seq(corpus, layer="none").with_layer("code", components=2).options["layer"]
            'code'
        """
        if unknown := options.keys() - set(self.settings.changeable):
            raise InputError(f"{min(unknown)} is not a setting of the layer.")
        anew = GMVAEConfig.model_fields if "preset" in options else ()
        kept = {
            name: self.options[name]
            for name in self.settings.model.model_fields
            if name not in anew
        }
        parsed: Any = self.settings.model.parse({**kept, **options, "layer": layer})
        if self.layer is not None:
            self.layer.remove()  # so that the copy has no hook of the old layer's
        try:
            new = copy.deepcopy(self)
        finally:
            if self.layer is not None:
                self.layer.attach(self.network)
        new._place(parsed)
        trained_on(new).update(trained_on(self))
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

    def layer_inputs(self, batches: Iterable[MaskedBatch], take: Callable[[Rows], object]) -> None:
        assert self.layer is not None
        once = self.layer.place.condition is None  # a recurrent layer runs at every position
        each_output(self.network, self.layer.place, batches, self.states, take, once)

    def layer_tokens(self, batch: MaskedBatch) -> Tensor | None:
        """The token of each vector that `layer_inputs` gives, or None if those are whole texts'."""
        raise NotImplementedError

    def keep(
        self,
        corpus: Texts,
        *,
        min_tokens: int | None = None,
        max_tokens: int | None = None,
        split_long: bool | None = None,
        skip_long: bool | None = None,
    ) -> Corpus:
        """The documents as this model takes them.

        Args:
            corpus, min_tokens, max_tokens, split_long, skip_long: As for `HTHVAE.keep`.
        """
        report_skipped(
            kept := self.filter_by_length(
                corpus,
                LengthConfig.of(
                    min_tokens=min_tokens,
                    max_tokens=max_tokens,
                    split_long=split_long,
                    skip_long=skip_long,
                ),
            )
        )
        return kept

    def filter_by_length(self, corpus: Texts, lengths: LengthConfig | None = None) -> Corpus:
        return self.tokenizer.filter_by_length(as_corpus(corpus), lengths)

    def token_count(self, document: Document) -> int:
        return self.tokenizer.token_count(document)

    def masked_epoch(
        self, kept: Corpus, size: int, policy: str, seed: int, unknown: float = 0.0
    ) -> list[MaskedGroup]:
        lengths = [self.tokenizer.token_count(document) for document in kept]
        groups = shuffled_groups(lengths, size, seed)
        return [MaskedGroup([kept[i] for i in group], policy, seed, unknown) for group in groups]

    def collate(self, documents: Sequence[Document]) -> MaskedBatch:
        """A `MaskedGroup` says how its texts are masked. Other documents get the policy `low`."""
        group = (
            documents if isinstance(documents, MaskedGroup) else MaskedGroup(documents, "low", 0)
        )
        return self.tokenizer.mask_batch(group, self.device)

    def with_options(self, **changes: Any) -> Self:
        return self.with_layer(**{"layer": self.options["layer"], **changes})

    def follow_stored(self, options: Mapping[str, Any], networks: object) -> None:
        """A stored run keeps its layer's place and width, which an earlier default may have set."""
        names = {"replaces", "aligned", "z_dim"} & options.keys()
        if not (changes := {k: options[k] for k in names if options[k] != self.options[k]}):
            return
        if chosen := changes.keys() - self._defaulted:
            name = min(chosen)
            raise InputError(
                f"The stored model has {name} = {changes[name]}, and the one given has "
                f"{self.options[name]}."
            )
        if self.layer is not None:
            self.layer.remove()
        self._place(cast(Any, self.settings.model.pick(self.options | changes)))

    def comparison_conditions(self, kept: Corpus, config: MaskEvalConfig) -> dict[str, Any]:
        """Two vocabularies will do, if they spell these texts in the same pieces."""
        tokenizer, spelled = self.tokenizer, []
        for block in blocks(kept):
            batch = tokenizer.mask_batch(
                MaskedGroup(block, config.masking, config.seed), torch.device("cpu")
            )
            for document, inputs in zip(block, batch.inputs.tolist(), strict=True):
                tokens = tokenizer.tokens(document).tolist()
                given = inputs[len(tokenizer.before) :][: len(tokens)]
                spelled.append(
                    repr((len(tokens), *map(tokenizer.decode, (tokens, given)))).encode()
                )
        return {"masks": hashed(*spelled)}

    def layer_and_inputs(self, texts: Texts, seed: int) -> tuple[Any, Any, list[Rows], Any]:
        layer = self._layer_in_use()
        batches = [self.collate(g) for g in self.masked_epoch(self.keep(texts), 16, "low", seed)]
        seen: list[Rows] = []
        self.layer_inputs(batches, seen.append)
        ids: Any = [self.layer_tokens(batch) for batch in batches]
        names = None if ids[0] is None else [self.tokenizer.words[at] for at in torch.cat(ids)]
        return layer.model, layer.guide, [each for each in seen if len(each)], names

    def log_density(self, texts: Texts, seed: int) -> LogDensity:
        layer, kept, tokenizer = self._layer_in_use(), self.keep(texts), self.tokenizer
        kept = kept.take(kept.sources.order)
        batches = (self.collate(MaskedGroup(some, None, 0)) for some in blocks(kept, _AT_ONCE))
        table = log_density(layer, self.network, batches, self.states, seed).tokens
        if self.layer_tokens(self.collate(kept[:1])) is not None:
            at, own = table.position - len(tokenizer.before), [*map(tokenizer.tokens, kept)]
            table = table[(at >= 0) & (at < np.array([*map(len, own)])[table.row])]
            table.insert(2, "token", [tokenizer.words[token] for token in np.concatenate(own)])
        position = table.groupby(kept.sources.numbers[table.row]).cumcount()
        table = table.assign(row=kept.rows[table.row], position=position)
        return LogDensity(table.reset_index(drop=True))

    def _layer_in_use(self) -> StochasticLayer:
        if self.layer is None or not self.has_active_layer:
            raise InputError("This run has no GMVAE layer in use.")
        return self.layer

    def weights_below(self, batch: MaskedBatch) -> list[nn.Parameter]:
        """Those that stay as they are once the layer is in use."""
        raise NotImplementedError

    def _new_layer(self, options: Any) -> StochasticLayer:
        raise NotImplementedError

    def _place(self, options: ImputerConfig) -> None:
        self.options |= options.model_dump()
        self.layer = None if options.layer == "none" else self._new_layer(options)
        if self.layer is not None:
            self.layer.to(self.device).active.fill_(False)
            self.layer.attach(self.network)


def new_pair(
    options: ImputerConfig, dim: int, condition_dim: int = 0, *, narrow: bool
) -> tuple[GMVAE, Any]:
    """With no residual, what z drops is lost. So unless it is `narrow`, it is nearly x's size."""
    own = options.model_dump(include=set(GMVAEConfig.model_fields))
    if own["z_dim"] is None and not narrow:
        own["z_dim"] = math.ceil(_WIDE * dim)
    model = GMVAE(dim, condition_dim=condition_dim, **own)
    return model, GMVAEGuide(model)
