"""A model with HT-HVAE's graph whose likelihood and posterior are known exactly."""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NoReturn, Self

import pyro
import torch
from pydantic import Field
from pyro.distributions import MultivariateNormal, Normal
from torch import Tensor, nn
from torch.distributions import Distribution

from ppl_models.data.document import blocks
from ppl_models.data.finite import NotFinite, first_not_finite, in_validation_data
from ppl_models.distributions.chain import MarkovChain
from ppl_models.errors import InputError, counted
from ppl_models.models.ht_hvae.priors import StandardPrior
from ppl_models.run.config import ModelSettings
from ppl_models.run.groups import places_by_count
from ppl_models.run.held_out import Split
from ppl_models.run.job import TrainingJob, TrainingPlan
from ppl_models.seeding import seeded
from ppl_models.settings import Settings, with_default
from ppl_models.text.batch import prefix_mask, to_device
from ppl_models.text.config import EncoderConfig, FreeBits
from ppl_models.text.encoders.hierarchical import HierarchicalEncoder
from ppl_models.train.config import KLTarget, NewWeights, Optimizer, SVIConfig
from ppl_models.train.loader import shuffled_groups
from ppl_models.train.optimizer import ParamGroup
from ppl_models.train.weights import joined

_STEP_SCALE = 0.5
_AT_ONCE = 256  # documents that are scored together
_ENCODER = {"encoder": "scratch", "encoder_width": 32, "encoder_layers": 1}


class _Options(Settings):
    dim: int = Field(ge=1)
    dense: bool
    noise: float = Field(gt=0)
    seed: int


class _TrainConfig(FreeBits, NewWeights, KLTarget, SVIConfig):
    batch_size: int = with_default(Optimizer, "batch_size", 64)


@dataclass(frozen=True, repr=False)
class VectorBatch:
    documents: Sequence[Tensor]  # each [sentences, dim]
    x: Tensor  # [documents, sentences, dim]: 0 at padding
    sentence_mask: Tensor  # [documents, sentences]: False at padding

    @classmethod
    def of(cls, documents: Sequence[Tensor], like: Tensor) -> Self:
        x = torch.nn.utils.rnn.pad_sequence(list(documents), batch_first=True).to(like)
        mask = prefix_mask([len(document) for document in documents])
        return cls(documents, x, to_device(mask, x.device))

    def __len__(self) -> int:
        return len(self.documents)

    def __repr__(self) -> str:
        return f"<Batch of {counted(len(self), 'document')}, {counted(self.token_count, 'vector')}>"

    @property
    def device(self) -> torch.device:
        return self.x.device

    @property
    def token_count(self) -> int:
        """Training reports its loss for each of these."""
        return sum(map(len, self.documents))


class GivenVectors(nn.Module):
    """The word level of an encoder, for documents whose sentences are vectors already."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.width = width

    def forward(self, batch: VectorBatch) -> Tensor:
        return batch.x[batch.sentence_mask]


def _eye(size: int) -> Tensor:
    """Exact answers are in float64, and so on the CPU, since MPS has none."""
    return torch.eye(size, dtype=torch.float64, device="cpu")


class LinearGaussian(nn.Module):
    """z_t ~ N(0, I); z_i ~ N(A z_{i-1} + B z_t, 0.5^2 I); x_i ~ N(C z_i, noise^2 I).

    Its sites are `z_t` [dim], `z` [sentences, dim] and the observed `x`. A document is a tensor of
    shape [sentences, dim]. The matrices never train.

    Args:
        dim: That of every vector.
        dense: Whether the matrices are rotated. If they are diagonal, the dimensions are
            independent in the posterior too.
        noise: The standard deviation of x_i.
        seed: From which dense matrices are drawn.

    Examples:
        >>> toy = ppl.LinearGaussian()
        >>> scores = ppl.Run(toy, ppl.guides.Exact(toy)).evaluate(toy.sample(5))
        >>> abs(scores.log_likelihood - scores.exact) < 1e-3
        True
    """

    kind = "linear-gaussian"
    settings = ModelSettings(training=_TrainConfig)
    kl_names: ClassVar = {"z_t": "kl_global", "z": "kl_local"}
    kl_shares: ClassVar = {"z_t": 0.55, "z": 0.45}
    A: Tensor
    B: Tensor
    C: Tensor
    z_0: Tensor

    def __init__(
        self, dim: int = 2, *, dense: bool = False, noise: float = 1.0, seed: int = 0
    ) -> None:
        super().__init__()
        options = _Options.parse({"dim": dim, "dense": dense, "noise": noise, "seed": seed})
        self.options = options.model_dump()
        self.global_dim = self.local_dim = dim = options.dim
        self.noise = options.noise
        self.global_prior = StandardPrior(dim)
        self.register_buffer("z_0", torch.zeros(dim), persistent=False)
        # The singular values. Dense matrices are rotated, and unequal ones then give correlations.
        ranges = {"A": (0.9, 0.6), "B": (0.3, 0.6), "C": (4.0, 0.3) if dense else (1.0, 1.5)}
        with seeded(options.seed, torch.device("cpu")):
            for name, (first, last) in ranges.items():
                # In float32 on the CPU, so that one seed gives one model everywhere.
                noises = torch.randn(dim, dim, dtype=torch.float32, device="cpu")
                turn = torch.linalg.qr(noises).Q if dense else _eye(dim)
                sizes = torch.linspace(first, last, dim)[:, None]
                self.register_buffer(name, sizes * turn.to(sizes))

    def forward(self, batch: VectorBatch) -> None:
        """p(z_t) prod_i p(z_i | z_{i-1}, z_t) p(x_i | z_i)"""
        mask = batch.sentence_mask
        with pyro.plate("documents", len(batch)):
            z_t = pyro.sample("z_t", self.global_prior(batch))
            z = pyro.sample("z", MarkovChain(self.transition, self.z_0, z_t.unsqueeze(-2), mask))
            pyro.sample("x", self.emission(z).mask(mask).to_event(1), obs=batch.x)

    def example_batch(self) -> VectorBatch:
        return self.collate([torch.zeros(count, self.local_dim) for count in (13, 1)])

    def transition(self, z_previous: Tensor, z_t: Tensor) -> Distribution:
        return Normal(z_previous @ self.A.T + z_t @ self.B.T, _STEP_SCALE).to_event(1)

    def emission(self, z: Tensor) -> Any:
        return Normal(z @ self.C.T, self.noise).to_event(1)

    @torch.no_grad()
    def sample(self, n: int, sentences: tuple[int, int] = (2, 8), seed: int = 0) -> list[Tensor]:
        """Draw documents, each a [sentences, local_dim] tensor.

        Args:
            n: How many.
            sentences: The fewest and the most that one may have.
            seed: Of the draws.
        """
        least, most = sentences
        if n < 1 or not 1 <= least <= most:
            raise InputError(f"Cannot draw {n} documents of {least} to {most} sentences.")
        with seeded(seed, self.device):
            blank = self.collate(list(torch.zeros(n, most, self.local_dim)))
            z = pyro.poutine.trace(self).get_trace(blank).nodes["z"]["value"]
            drawn, lengths = self.emission(z).sample().cpu(), torch.randint(least, most + 1, [n])
        return [x[:length] for x, length in zip(drawn, lengths, strict=True)]

    def log_likelihood(self, documents: Sequence[Tensor]) -> Tensor:
        """The exact log p(x) of each document, in float64.

        Args:
            documents: A [sentences, local_dim] tensor for each.
        """
        scores = []
        for x in self.keep(documents):
            prior, reading = self._joint(len(x))
            covariance = reading @ prior @ reading.T + self.noise**2 * _eye(x.numel())
            marginal = MultivariateNormal(covariance.new_zeros(x.numel()), covariance)
            scores.append(marginal.log_prob(x.flatten().to(covariance)))
        return torch.stack(scores)

    def posterior(self, document: Tensor) -> Any:
        """The exact MultivariateNormal of z_t, z_1, ..., z_n joined end to end, in float64.

        Args:
            document: A [sentences, local_dim] tensor.
        """
        (x,) = self.keep([document])
        prior, reading = self._joint(len(x))
        precision = prior.inverse() + reading.T @ reading / self.noise**2
        loc = torch.linalg.solve(precision, reading.T @ x.flatten().to(prior) / self.noise**2)
        return MultivariateNormal(loc, precision_matrix=(precision + precision.T) / 2)

    def _joint(self, n: int) -> tuple[Tensor, Tensor]:
        """The covariance of u = (z_t, z_1, ..., z_n), and the matrix that takes u to E[x | u]."""
        A, B, C = (each.cpu().double().contiguous() for each in (self.A, self.B, self.C))
        identity, dim = _eye(n + 1), self.local_dim
        previous, first = identity.new_zeros(2, n + 1, n + 1)
        previous[2:, 1:-1], first[1:, 0] = identity[2:, 2:], 1
        scales = identity.new_tensor([1.0] * dim + [_STEP_SCALE] * n * dim)
        slopes = torch.kron(previous, A) + torch.kron(first, B)  # u = slopes u + scales * noise
        root = torch.linalg.solve(_eye(len(scales)) - slopes, scales.diag())
        return root @ root.T, torch.kron(identity[1:], C)

    @property
    def device(self) -> torch.device:
        return self.z_0.device

    def encoder_options(self, **options: Any) -> EncoderConfig:
        parsed = EncoderConfig.parse(_ENCODER | options)
        if parsed.encoder != "scratch":
            raise InputError(f'This model has no words, so it has no encoder "{parsed.encoder}".')
        return parsed

    def make_encoder(self, *, look_ahead: bool = False, **options: Any) -> HierarchicalEncoder:
        """The paper's encoder, with each x_i in place of the word level's vector."""
        parsed = self.encoder_options(**options)
        size = (parsed.encoder_width, parsed.encoder_layers)
        return HierarchicalEncoder(GivenVectors(self.local_dim), *size, look_ahead).to(self.device)

    def keep(self, documents: Sequence[Tensor]) -> list[Tensor]:
        """The documents, as a list. None is skipped."""
        kept = list(documents)
        wanted = (self.local_dim,)
        if not kept or not all(
            isinstance(x, Tensor) and x.shape[1:] == wanted and len(x) for x in kept
        ):
            raise InputError(
                "This model takes a list of finite tensors of shape "
                f"[sentences, {self.local_dim}]. model.sample(n) draws one."
            )
        for row, x in enumerate(kept):
            if found := first_not_finite(x):
                raise NotFinite(
                    f"The document in row {row:,} holds {found}. This model takes finite tensors "
                    f"of shape [sentences, {self.local_dim}]."
                )
        return kept

    def batches(
        self, documents: Sequence[Tensor], size: int = 64, *, seed: int = 0
    ) -> Iterator[VectorBatch]:
        """One shuffled epoch."""
        return map(self.collate, self.epoch(self.keep(documents), size, seed))

    def epoch(self, kept: Sequence[Tensor], size: int, seed: int) -> list[list[Tensor]]:
        # As if all were of one length: a guide that mishandles padding should meet some.
        return [[kept[i] for i in group] for group in shuffled_groups([0] * len(kept), size, seed)]

    def collate(self, documents: Sequence[Tensor]) -> VectorBatch:
        return VectorBatch.of(documents, like=self.z_0)

    def sentence_count(self, document: Tensor) -> int:
        return len(document)

    @classmethod
    def options_from(cls, data: Any) -> NoReturn:
        raise InputError("The linear-Gaussian model reads no files. Use it from Python.")

    def training_plan(self, job: TrainingJob) -> TrainingPlan:
        """Without `valid` there is no validation, since more documents can always be drawn."""
        config, training = job.config, self.keep(job.train)
        with in_validation_data():
            held_out = [] if job.valid is None else self.keep(job.valid)[: config.valid_size]
        description = {
            **{"documents": len(training), "valid_documents": len(held_out), "skipped": 0},
            "identity": {"training": _fingerprint(training), "validation": _fingerprint(held_out)},
        }
        job.split = Split(training, training, held_out, description)
        size, tokens = config.batch_size, sum(map(len, training)) / len(training)
        loader = job.loader()._replace(
            typical_tokens=size * tokens, token_count=lambda _, b: b.token_count
        )
        groups = dict.fromkeys(
            joined(self, job.guide).parameters(),
            ParamGroup(config.new_learning_rate or config.learning_rate),
        )
        return job.plan([job.stage("guide", loader=loader, param_groups=groups)])

    def scoring_groups(self, kept: Sequence[Tensor]) -> list[list[int]]:
        """Each has one number of sentences, so that a guide need not know padding."""
        alike = places_by_count(map(len, kept)).values()
        return [group for places in alike for group in blocks(places, _AT_ONCE)]

    def more_scores(
        self, guide: Any, kept: Sequence[Tensor], table: Any, seed: int
    ) -> dict[str, Any]:
        table["exact"] = self.log_likelihood(kept).numpy()
        return {"exact": float(table.exact.sum())}


def _fingerprint(documents: Sequence[Tensor]) -> str:
    content = b"".join(x.detach().cpu().float().numpy().tobytes() for x in documents)
    return hashlib.sha256(content).hexdigest()[:16]
