"""ARAE (Zhao et al., 2018): an autoencoder, and a GAN that learns to draw its codes."""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any, Literal, NamedTuple, NoReturn

import pyro
import torch
from pyro.distributions import Delta
from torch import Tensor, nn
from torch.nn.functional import normalize

from ppl_models import processes
from ppl_models.data.config import Splitter
from ppl_models.data.document import Document
from ppl_models.errors import InputError
from ppl_models.models.baselines.adversarial import AdversarialStage
from ppl_models.models.baselines.batches import loader_of
from ppl_models.models.baselines.config import ARAEConfig, ARAETrainConfig
from ppl_models.models.baselines.lstm_decoder import LSTMDecoder
from ppl_models.run.config import ModelSettings
from ppl_models.run.job import TrainingJob, TrainingPlan
from ppl_models.text.batch import Batch, pad
from ppl_models.text.decoders.base import select
from ppl_models.text.model import TextModel, usual_decoder
from ppl_models.text.pretrained import Source
from ppl_models.text.prior import GivenLatents
from ppl_models.text.stages import may_start_from_data, warn_of_unread_titles

_NOISE_DIM = 100
_BATCH_TOKENS = 400

_USUAL = ARAEConfig.model_construct()


class ARAE(TextModel):
    """It is no Pyro program: it has no likelihood, and its guide is None. Its weights are all new.

    Args:
        decoder: It takes only this model's tokenizer and the length of its context.
        lstm_width: That of the LSTMs, the embeddings and the code.
        common_tokens, shortcut: As for `HVAE`.
        splitter, dropout: As for `HTHVAE`.
        preset: There is only "paper".

    Examples:
        >>> len(ppl.Run(ppl.ARAE("distilbert/distilgpt2")).generate(2, max_length=5))
        2
    """

    kind = "arae"
    settings = ModelSettings(ARAEConfig, ARAETrainConfig, default_guide="")
    code_site = "code"
    decoder: LSTMDecoder

    def __init__(
        self,
        decoder: Source | None = None,
        *,
        lstm_width: int = _USUAL.lstm_width,
        common_tokens: int = _USUAL.common_tokens,
        shortcut: bool = _USUAL.shortcut,
        preset: Literal["paper"] = _USUAL.preset,
        splitter: Splitter | None = None,
        dropout: float = _USUAL.dropout,
    ) -> None:
        sizes = ARAEConfig.of(
            decoder=usual_decoder(decoder),
            lstm_width=lstm_width,
            common_tokens=common_tokens,
            shortcut=shortcut,
            preset=preset,
            splitter=splitter,
            dropout=dropout,
        )
        width = self.code_dim = sizes.lstm_width
        words = LSTMDecoder(sizes, width, has_markers=False)
        super().__init__(words, words.described_by(sizes))
        self.encoder = LastState(words.shortlist.size, width)
        self.encoder.embedding.register_forward_pre_hook(words.shortlist.to_rows)
        self.generator = _mlp(_NOISE_DIM, width, width, width)
        self.critic = _mlp(width, width, width, 1)

    def forward(self, batch: Batch, noise: float = 0.0) -> Tensor:
        """[documents]: log p(x | the code of x, plus noise of this standard deviation)"""
        code = self.encode(batch)
        plans = self.plans(code + noise * torch.randn_like(code))
        return self.likelihood(batch, plans).log_prob(batch.tokens)

    def encode(self, batch: Batch) -> Tensor:
        return normalize(self.encoder(batch), dim=-1)

    def draw_codes(self, n: int) -> Tensor:
        return normalize(self.generator(torch.randn(n, _NOISE_DIM, device=self.device)), dim=-1)

    def plans(self, code: Tensor) -> Tensor:
        """Back on the sphere, from noise or an interpolation, at the embeddings' scale."""
        return normalize(code, dim=-1).unsqueeze(-2) * self.code_dim**0.5

    def training_plan(self, job: TrainingJob) -> TrainingPlan:
        if job.guide is not None:
            raise InputError(
                "This model has no latents for a guide to sample, so its guide is None."
            )
        if job.objective is not None or job.choices.optimizer is not None:
            raise InputError("ARAE is not a Pyro program, so it takes no objective or optimizer.")
        if processes.count() > 1:
            raise InputError("ARAE trains in one process alone.")
        warn_of_unread_titles(job)
        if may_start_from_data(job):
            self.decoder.add_words(map(self.marked, job.split.training))
        return job.plan([AdversarialStage(job, loader_of(job, _BATCH_TOKENS))])

    def evaluate_otherwise(self, data: Any, config: Any) -> NoReturn:
        raise InputError(
            "ARAE has no perplexity, because its generator gives the codes no density. Generate "
            "texts, and score those with bleu."
        )

    def plan_source(
        self,
        documents: Sequence[Document],
        given: GivenLatents,
        shift: Tensor | None,
        noise: int | None,
    ) -> "_Codes":
        codes = torch.stack([*given["code"]]) if given else self.draw_codes(len(documents))
        return _Codes(self, codes if shift is None else codes + shift)

    def run_method(self, name: str, guide: None) -> Callable[[Batch], None] | None:
        return self._sample_code if name == "embed" else None

    def _sample_code(self, batch: Batch) -> None:
        with pyro.plate("documents", len(batch)):
            pyro.sample("code", Delta(self.encode(batch), event_dim=1))

    def posterior_draw(self, guide: Any, batch: Batch) -> dict[str, Tensor]:
        return {"code": self.encode(batch)}


class _Codes(NamedTuple):
    model: ARAE
    codes: Tensor

    def __call__(self, sentences: int) -> Tensor:
        return self.model.plans(self.codes)

    def code(self) -> Tensor:
        return self.codes


class LastState(nn.Module):
    """ARAE's: that of an LSTM, after the text's tokens."""

    def __init__(self, vocabulary: int, width: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(vocabulary, width)
        self.lstm = nn.LSTM(width, width, batch_first=True)

    def forward(self, batch: Batch) -> Tensor:
        tokens, mask = pad([each.tokens for each in batch.encodings], batch.device)
        # Padding comes later, so it changes no state that is taken. Packing is slow on a CPU.
        states, _ = self.lstm(self.embedding(tokens))
        return select(states, mask.sum(1, keepdim=True) - 1)[:, 0]


def _mlp(*widths: int) -> nn.Sequential:
    layers = [part for pair in pairwise(widths) for part in (nn.Linear(*pair), nn.LeakyReLU(0.2))]
    return nn.Sequential(*layers[:-1])
