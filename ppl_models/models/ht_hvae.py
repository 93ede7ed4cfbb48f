"""HT-HVAE: a global latent, a Markov chain of sentence latents, and a pretrained decoder."""

from collections.abc import Sequence
from typing import Any, ClassVar

import pyro
import torch
from torch import Tensor, nn

from ppl_models.data.batch import Batch
from ppl_models.distributions.chain import MarkovChain
from ppl_models.errors import InputError
from ppl_models.models.options import DEFAULT_DECODER, EncoderOptions, LatentOptions
from ppl_models.models.parameters import register
from ppl_models.models.priors import MarkovTransition, StandardPrior, TitlePrior
from ppl_models.models.text_model import TextModel, Title
from ppl_models.nets.encoder import HierarchicalEncoder
from ppl_models.nets.options import Sampling
from ppl_models.nets.planner import Planner
from ppl_models.nets.pretrained import Source
from ppl_models.nets.word_encoders import PretrainedWords, ScratchWords
from ppl_models.nets.writing import Plans


class HTHVAE(TextModel):
    """Sites: `z_t` [global_dim], `z` [sentences, local_dim] and the observed `tokens`.

    conditional: whether a title steers the prior of z_t and the decoder.
    global_prior: a module, batch -> the distribution of z_t. It must not read the texts.
    transition: a module, (z_{i-1}, z_t) -> the distribution of z_i.
    options: `global_dim`, `local_dim`, `plan_dim`, `dropout` and `freeze_embeddings`.
    """

    kind = "ht-hvae"
    default_transition: ClassVar[type[nn.Module]] = MarkovTransition
    z_0: Tensor

    def __init__(
        self,
        decoder: Source = DEFAULT_DECODER,
        *,
        conditional: bool = False,
        global_prior: nn.Module | None = None,
        transition: nn.Module | None = None,
        **options: Any,
    ) -> None:
        sizes = LatentOptions.parse({"decoder": decoder, **options})
        super().__init__(sizes, conditional, sizes.plan_dim)
        self.global_dim, self.local_dim = sizes.global_dim, sizes.local_dim
        if global_prior is None and conditional:
            global_prior = TitlePrior(self.global_dim, self.decoder.lm.vocabulary)
        if transition is None:
            transition = type(self).default_transition(self.global_dim, self.local_dim)
        self.global_prior = StandardPrior(self.global_dim) if global_prior is None else global_prior
        self.transition = transition
        self.planner = Planner(self.local_dim, sizes.plan_dim)
        self.register_buffer("z_0", torch.zeros(self.local_dim), persistent=False)

    def forward(self, batch: Batch) -> None:
        """p(z_t) prod_i p(z_i | z_{i-1}, z_t) p(x_i | x_<i, z_1..i)"""
        register(self)
        with pyro.plate("documents", len(batch)):
            z_t = pyro.sample("z_t", self.global_prior(batch))
            z = pyro.sample("z", self._chain(self.z_0, z_t, batch.sentence_mask))
            pyro.sample("tokens", self.likelihood(batch, self.planner(z)), obs=batch.tokens)

    @property
    def has_custom_parts(self) -> bool:
        own = (TitlePrior if self.conditional else StandardPrior, self.default_transition, Planner)
        return tuple(map(type, (self.global_prior, self.transition, self.planner))) != own

    def make_encoder(self, **options: Any) -> HierarchicalEncoder:
        """A new encoder for a guide to own, from `encoder`, `encoder_width`, `encoder_layers`."""
        parsed = EncoderOptions.parse(options)
        size = (parsed.encoder_width, parsed.encoder_layers)
        if parsed.encoder == "scratch":
            words: nn.Module = ScratchWords(self.decoder.lm.vocabulary, *size)
        else:
            words = PretrainedWords(parsed.encoder)
        return HierarchicalEncoder(words, *size).to(self.device)

    def generate(self, n: int, title: Title, sampling: Sampling) -> list[str]:
        return self.decode(self._draw_z_t(n, title), None, title, sampling)

    def decode(
        self,
        z_t: Tensor | None,
        z: Sequence[Tensor] | Tensor | None,
        title: Title,
        sampling: Sampling,
    ) -> list[str]:
        """A text for each z_t. The prior draws z_t if it is None, and the z_i past those given."""
        if isinstance(z, Tensor) and z.dim() == 2:
            z = [z]  # one text's sentences
        if z_t is None:
            if z is None:
                raise InputError("Give z_t, z or both. For the prior alone, use generate.")
            z_t = self._draw_z_t(len(z), title)
        z_t = self._latents("z_t", z_t, "texts", self.global_dim)
        if z is None:
            z = z_t.new_zeros(len(z_t), 0, self.local_dim)
        if len(z) != len(z_t):
            raise InputError(f"z is for {len(z)} texts, and z_t for {len(z_t)}.")
        given = [self._latents("Each text's z", one, "sentences", self.local_dim) for one in z]
        return self._write(
            self._blank_batch(len(z_t), title),
            lambda rows: self._plans(z_t[rows], [given[row] for row in rows]),
            sampling,
        )

    def _draw_z_t(self, n: int, title: Title) -> Tensor:
        return self.global_prior(self._blank_batch(n, title)).expand([n]).sample()

    def _chain(self, start: Tensor, z_t: Tensor, mask: Tensor) -> MarkovChain:
        return MarkovChain(self.transition, start, z_t.unsqueeze(-2), mask)

    def _plans(self, z_t: Tensor, given: list[Tensor]) -> Plans:
        """Plans for as many sentences as the decoder turns out to write."""
        chains = [[self.z_0, *one] for one in given]
        one_more = z_t.new_ones(len(z_t), 1, dtype=torch.bool)
        plans = z_t.new_zeros(len(z_t), 0, 0)

        def at_least(sentences: int) -> Tensor:
            nonlocal plans
            for i in range(plans.shape[1] + 1, sentences + 1):
                previous = torch.stack([chain[i - 1] for chain in chains])
                drawn = self._chain(previous, z_t, one_more).sample()[:, 0]
                for chain, z_i in zip(chains, drawn, strict=True):
                    if len(chain) == i:
                        chain.append(z_i)
                plans = self.planner(torch.stack([torch.stack(c[1 : i + 1]) for c in chains]))
            return plans

        return at_least

    def _latents(self, name: str, values: Tensor, rows: str, dim: int) -> Tensor:
        values = torch.atleast_2d(torch.as_tensor(values).to(self.z_0))
        if values.shape[1:] != (dim,):
            raise InputError(f"{name} has shape [{rows}, {dim}], not {list(values.shape)}.")
        if not values.isfinite().all():
            raise InputError(f"{name} holds NaN or infinity.")
        return values
