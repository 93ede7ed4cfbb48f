"""hVAE (Shen et al., 2019): two stacked latents for a whole text, and two levels of LSTM."""

from functools import partial
from typing import Any, ClassVar, Literal

import pyro
import torch
from pyro.distributions import Normal
from torch import Tensor, nn
from torch.distributions import Distribution

from ppl_models.data.config import Splitter
from ppl_models.infer.objectives import ELBO
from ppl_models.infer.terms import TEXT, Draw, Terms
from ppl_models.models.baselines.batches import loader_of
from ppl_models.models.baselines.code_vae import CodeVAE
from ppl_models.models.baselines.config import HVAEConfig, HVAEEncoderConfig, HVAETrainConfig
from ppl_models.models.baselines.lstm_decoder import LSTMDecoder
from ppl_models.models.ht_hvae.priors import StandardPrior
from ppl_models.run.config import ModelSettings
from ppl_models.run.job import TrainingJob, TrainingPlan
from ppl_models.text.batch import Batch
from ppl_models.text.layers import LSTM, GaussianHead
from ppl_models.text.model import usual_decoder
from ppl_models.text.pretrained import Source
from ppl_models.text.stages import decoder_stage, may_start_from_data, pretrained_groups
from ppl_models.train.optimizer import ParamGroup
from ppl_models.train.weights import joined

_PLAN_SCALE = 3  # near the embeddings', or the word LSTM is slow to notice a plan
_BATCH_TOKENS = 400
_WORDS_SPEED, _ENCODER_SPEED = 30, 0.2  # of the guide, in multiples of the learning rate
_MOST_FREE_BITS = 32.0  # nats a document

_USUAL = HVAEConfig.model_construct()


class HVAE(CodeVAE):
    """p(x, z_2, z_1) = p(z_2) p(z_1 | z_2) prod_i p(x_i | plan_i(z_1)), with all weights new.

    Its guide is `DocumentGuide`.

    Args:
        decoder: It takes only this model's tokenizer and the length of its context.
        global_dim, local_dim: The dimensions of z_2 and of z_1.
        plan_dim: The width of a sentence's plan.
        lstm_width: That of the word LSTM and the embeddings.
        common_tokens: The most tokens that have vectors of their own, or 0 for all. Those that
            make up 99% of the training texts are chosen, and the others share one.
        shortcut: Also add the plan to the word LSTM's output, from where it reaches the words.
        splitter, dropout: As for `HTHVAE`.
        preset: There is only "paper".

    Examples:
        >>> ppl.HVAE("distilbert/distilgpt2", local_dim=8).latent_dims
        {'z_2': 32, 'z_1': 8}
    """

    kind = "hvae"
    settings = ModelSettings(
        HVAEConfig, HVAETrainConfig, guide=HVAEEncoderConfig, default_guide="document"
    )
    kl_names: ClassVar = {"z_2": "kl_global", "z_1": "kl_local"}
    kl_shares: ClassVar = {"z_2": 0.55, "z_1": 0.45}
    code_site = "z_1"
    decoder: LSTMDecoder

    def __init__(
        self,
        decoder: Source | None = None,
        *,
        global_dim: int = _USUAL.global_dim,
        local_dim: int = _USUAL.local_dim,
        plan_dim: int = _USUAL.plan_dim,
        lstm_width: int = _USUAL.lstm_width,
        common_tokens: int = _USUAL.common_tokens,
        shortcut: bool = _USUAL.shortcut,
        preset: Literal["paper"] = _USUAL.preset,
        splitter: Splitter | None = None,
        dropout: float = _USUAL.dropout,
    ) -> None:
        sizes = HVAEConfig.of(
            decoder=usual_decoder(decoder),
            global_dim=global_dim,
            local_dim=local_dim,
            plan_dim=plan_dim,
            lstm_width=lstm_width,
            common_tokens=common_tokens,
            shortcut=shortcut,
            preset=preset,
            splitter=splitter,
            dropout=dropout,
        )
        words = LSTMDecoder(sizes, sizes.plan_dim, has_markers=True)
        super().__init__(words, words.described_by(sizes))
        self.code_dim = sizes.local_dim
        self.latent_dims = {"z_2": sizes.global_dim, "z_1": sizes.local_dim}
        self.prior = StandardPrior(sizes.global_dim)
        self.head = GaussianHead(sizes.global_dim, sizes.local_dim)
        self.planner = LSTM(sizes.local_dim, sizes.plan_dim, batch_first=True)

    def forward(self, batch: Batch) -> None:
        with pyro.plate("documents", len(batch)):
            z_2 = pyro.sample("z_2", self.prior(batch))
            z_1 = pyro.sample("z_1", self.p_z_1(z_2))
            plans = self.plans(z_1, batch.sentence_mask.shape[1])
            pyro.sample("tokens", self.likelihood(batch, plans), obs=batch.tokens)

    def p_z_1(self, z_2: Tensor) -> Distribution:
        return Normal(*self.head(z_2)).to_event(1)

    def plans(self, code: Tensor, sentences: int) -> Tensor:
        """The sentence LSTM reads z_1 once for each sentence."""
        inputs = code.reshape(-1, 1, self.code_dim).expand(-1, sentences, -1)
        return _PLAN_SCALE * self.planner(inputs)[0].unflatten(0, code.shape[:-1])

    def training_plan(self, job: TrainingJob) -> TrainingPlan:
        loader, is_new = loader_of(job, _BATCH_TOKENS), self.is_new
        objective = partial(self._objective, job.config)
        stage = decoder_stage(job, _guides_groups(job), loader=loader, make_objective=objective)
        if may_start_from_data(job):
            self.start_word_tables(
                [*joined(self, job.guide).modules()], job.split.training, job.config.seed
            )
            self.decoder.add_words(map(self.marked, job.split.training))
            if is_new:
                self.start_guide(job, loader)
        return job.plan([stage])

    def _objective(self, config: HVAETrainConfig, **particles: Any) -> ELBO | None:
        own = config.freeze_model or config.rate or config.free_bits_global + config.free_bits_local
        if own or not config.free_bits_per_token:
            return None
        return FreeBitsByLength(config.free_bits_per_token, **particles)


def _guides_groups(job: TrainingJob) -> dict[nn.Parameter, ParamGroup]:
    """At one rate for all, the convolutions blur the words before their vectors have moved."""
    rate, pretrained = job.config.learning_rate, pretrained_groups(job)
    groups: dict[nn.Parameter, ParamGroup] = {}
    for part in [] if job.guide is None else job.guide.modules():
        times = _WORDS_SPEED if isinstance(part, nn.Embedding) else _ENCODER_SPEED
        groups |= dict.fromkeys(part.parameters(recurse=False), ParamGroup(times * rate, 0.0))
    return groups | pretrained


class FreeBitsByLength(ELBO):
    """The KL of both sites together is not pushed below a floor that grows with the text.

    Under the plain ELBO, an LSTM that starts from nothing soon does without its latents.
    """

    def __init__(self, per_token: float, **options: Any) -> None:
        super().__init__(**options)
        self.per_token = per_token

    def _objective(self, model: Any, terms: Terms, draws: list[Draw]) -> Tensor:
        batch, total = draws[0].model[TEXT]["fn"].batch, sum(terms.kl.values())
        tokens = torch.tensor([len(each.tokens) + 1 for each in batch.encodings]).to(total)
        floor = (self.per_token * tokens).clamp(max=_MOST_FREE_BITS)
        kl = {
            site: torch.where(total < floor, floor / len(terms.kl), own)
            for site, own in terms.kl.items()
        }
        return super()._objective(model, Terms(terms.reconstruction, kl), draws)
