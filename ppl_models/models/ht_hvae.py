"""HT-HVAE: a global latent, a Markov chain of sentence latents, and a pretrained decoder."""

from collections.abc import Sequence
from typing import Any, ClassVar

import pyro
import torch
from torch import Tensor, nn

from ppl_models.data.batch import Batch
from ppl_models.distributions.chain import MarkovChain
from ppl_models.errors import InputError
from ppl_models.models.options import DEFAULT_DECODER, PAPER_ENCODER, EncoderOptions, LatentOptions
from ppl_models.models.parameters import register
from ppl_models.models.planning import GrowingPlans
from ppl_models.models.priors import MarkovTransition, MixturePrior, StandardPrior, TitlePrior
from ppl_models.models.text_model import TextModel, Title, pretrained_lm
from ppl_models.nets.bag import Bag, BagEncoder
from ppl_models.nets.decoder import Decoder
from ppl_models.nets.encoder import Encoder
from ppl_models.nets.encoder_choice import build_encoder
from ppl_models.nets.lexicon import Lexicon
from ppl_models.nets.options import Sampling
from ppl_models.nets.planner import Planner, TopicPlanner
from ppl_models.nets.pretrained import Source
from ppl_models.nets.word_encoders import ScratchWords
from ppl_models.nets.writing import FREE, Script


class HTHVAE(TextModel):
    """Sites: `z_t` [global_dim], `z` [sentences, local_dim] and the observed `tokens`.

    conditional: whether a title steers the prior of z_t and the decoder.
    global_prior: a module, batch -> the distribution of z_t. It must not read the texts.
    transition: a module, (z_{i-1}, z_t) -> the distribution of z_i.
    options: `preset`, `global_dim`, `local_dim`, `plan_dim`, `clusters`, `dropout`,
        `freeze_embeddings` and `lora_rank`.
    """

    kind = "ht-hvae"
    default_transition: ClassVar[type[nn.Module]] = MarkovTransition
    decoder: Decoder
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
        if sizes.clusters and (conditional or global_prior is not None):
            other = "a title" if conditional else "global_prior"
            raise InputError(f"clusters and {other} each set the prior of z_t. Give one of them.")
        if type(global_prior) is MixturePrior and not conditional:  # a run can build it again
            sizes = _with_mixture(sizes, global_prior)
        as_paper, lm = sizes.preset == "paper", pretrained_lm(sizes)
        super().__init__(Decoder(lm, sizes.plan_dim, topics=not as_paper), sizes, conditional)
        self.global_dim, self.local_dim = sizes.global_dim, sizes.local_dim
        vocabulary = lm.vocabulary
        if global_prior is None and sizes.clusters:
            global_prior = MixturePrior(self.global_dim, sizes.clusters)
        if global_prior is None and conditional:
            reader = ScratchWords(vocabulary, 128, layers=2) if as_paper else Bag(vocabulary, 128)
            global_prior = TitlePrior(self.global_dim, reader)
        if transition is None:
            transition = type(self).default_transition(self.global_dim, self.local_dim)
        self.global_prior = StandardPrior(self.global_dim) if global_prior is None else global_prior
        self.transition = transition
        self.planner = (
            Planner(self.local_dim, sizes.plan_dim)
            if as_paper
            else TopicPlanner(self.global_dim, self.local_dim, sizes.plan_dim)
        )
        self.register_buffer("z_0", torch.zeros(self.local_dim), persistent=False)

    def forward(self, batch: Batch) -> None:
        """p(z_t) prod_i p(z_i | z_{i-1}, z_t) p(x_i | x_<i, z_1..i, z_t)"""
        register(self)
        with pyro.plate("documents", len(batch)):
            z_t = pyro.sample("z_t", self.global_prior(batch))
            z = pyro.sample("z", self._chain(self.z_0, z_t, batch.sentence_mask))
            pyro.sample("tokens", self.likelihood(batch, self.planner(z_t, z)), obs=batch.tokens)

    @property
    def has_custom_parts(self) -> bool:
        plain = MixturePrior if self.options["clusters"] else StandardPrior
        prior = TitlePrior if self.conditional else plain
        planner = Planner if self.decoder.topics is None else TopicPlanner
        own = (prior, self.default_transition, planner)
        return tuple(map(type, (self.global_prior, self.transition, self.planner))) != own

    def encoder_options(self, **options: Any) -> EncoderOptions:
        """With the preset's defaults for those that are not given."""
        paper = PAPER_ENCODER if self.options["preset"] == "paper" else {}
        return EncoderOptions.parse(paper | options)

    def make_encoder(self, *, look_ahead: bool = False, **options: Any) -> Encoder:
        """A new encoder for a guide to own, from `encoder`, `encoder_width`, `encoder_layers`.

        look_ahead: whether a sentence's features also know the rest of its document.
        """
        parsed = self.encoder_options(**options)
        size = (parsed.encoder_width, parsed.encoder_layers)
        encoder = build_encoder(parsed.encoder, self.decoder.vocabulary, *size, look_ahead)
        encoder, topics = encoder.to(self.device), self.decoder.topics
        if isinstance(encoder, BagEncoder) and self.trained_on and topics is not None:
            # A guide for a trained model starts from the words as that model knows them.
            encoder.words.start_from(Lexicon(topics.words.rows, topics.words.weight))
        return encoder

    def generate(self, n: int, title: Title, sampling: Sampling, script: Script) -> list[str]:
        return self.decode(self.draw_z_t(n, title), None, title, sampling, script)

    def decode(
        self,
        z_t: Tensor | None,
        z: Sequence[Tensor] | Tensor | None,
        title: Title,
        sampling: Sampling,
        script: Script = FREE,
    ) -> list[str]:
        """A text for each z_t. The prior draws z_t if it is None, and the z_i past those given."""
        if isinstance(z, Tensor) and z.dim() == 2:
            z = [z]  # one text's sentences
        if z_t is None:
            if z is None:
                raise InputError("Give z_t, z or both. For the prior alone, use generate.")
            z_t = self.draw_z_t(len(z), title)
        z_t = self._latents("z_t", z_t, "texts", self.global_dim)
        if z is None:
            z = z_t.new_zeros(len(z_t), 0, self.local_dim)
        if len(z) != len(z_t):
            raise InputError(f"z is for {len(z)} texts, and z_t for {len(z_t)}.")
        given = [self._latents("Each text's z", one, "sentences", self.local_dim) for one in z]

        def plans(rows: list[int]) -> GrowingPlans:
            chains = [[self.z_0, *given[row]] for row in rows]
            return GrowingPlans(self._draw_next, self.planner, z_t[rows], chains, script.noise)

        return self._write(self.blank_batch(len(z_t), title), plans, sampling, script)

    def draw_z_t(self, n: int, title: Title) -> Tensor:
        return self.global_prior(self.blank_batch(n, title)).expand([n]).sample()

    def _chain(self, start: Tensor, z_t: Tensor, mask: Tensor) -> MarkovChain:
        return MarkovChain(self.transition, start, z_t.unsqueeze(-2), mask)

    def _draw_next(self, z_previous: Tensor, z_t: Tensor) -> Tensor:
        one_more = z_t.new_ones(len(z_t), 1, dtype=torch.bool)
        return self._chain(z_previous, z_t, one_more).sample()[:, 0]


def _with_mixture(sizes: LatentOptions, prior: MixturePrior) -> LatentOptions:
    clusters, dim = prior.loc.shape
    if dim != sizes.global_dim:
        raise InputError(f"The prior has {dim} dimensions, and global_dim is {sizes.global_dim}.")
    return sizes.model_copy(update={"clusters": clusters})
