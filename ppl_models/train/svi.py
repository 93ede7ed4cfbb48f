"""The stage that trains a model and its guide. Each of its steps is one `pyro.infer.SVI.step`."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import cached_property, partial
from itertools import chain, islice
from typing import Any

import pyro
import torch
from pyro.infer import SVI, TraceEnum_ELBO, TraceTailAdaptive_ELBO
from pyro.optim import PyroOptim
from torch import Tensor, nn

from ppl_models import processes
from ppl_models.data.vectors import Rows
from ppl_models.infer.families import family_among, summed_by
from ppl_models.infer.mode import (
    device_of,
    differentiable_rnns,
    evaluating,
    frozen_weights,
    in_mode,
    note_trained_on,
    without_registering,
)
from ppl_models.infer.objectives import ELBO, Bound
from ppl_models.infer.precision import computing_in, remembering, sampling_gradients
from ppl_models.infer.schedules import KLController, Warmup
from ppl_models.infer.terms import log_joint
from ppl_models.infer.traces import latents_of, no_guide, run_sites, values_of
from ppl_models.protocol import optional_method
from ppl_models.seeding import derive_seed, seeded
from ppl_models.train import pyro_optimizers
from ppl_models.train.corpus_share import CorpusLevel, CorpusShare
from ppl_models.train.loader import Loader
from ppl_models.train.micro_batches import MicroBatch, Sums, averages, own_micro_batches, totals_of
from ppl_models.train.optimizer import FusedAdamW, finite_gradient_norm, learning_rate_factor
from ppl_models.train.parallel import DataParallel
from ppl_models.train.stage import Metric, Review, Stage, with_metrics
from ppl_models.train.weights import joined, prefixed, refuse_strays, under

# Over all its documents. With fewer, the luck of the draw would choose the best weights.
_VALIDATION_DRAWS = 16
_GAIN_GROUPS, _GAIN_DOCUMENTS, _GAIN_TOKENS = 8, 4, 800  # the most that `latent_gain` looks at


@dataclass(eq=False)
class SVIStage(Stage):
    """`TrainingJob.stage` makes one.

    Attributes:
        elbo: Any Pyro ELBO that has `differentiable_loss`.
        weights: Those that train, by their names in `joined(model, guide)`.
        config: The settings of training, with those of `Gradients`.
        corpus: What lets a batch stand for it. With None, the batch's loss is taken as it is.
        kl_names: The name under which the KL of each site or family is reported.
        warmup: The schedule among the ELBO's betas, if it has one.
        within: Makes a context in which the model is called.
        on_begin: Is given the step at which the stage begins, or resumes.
    """

    name: str
    model: Any
    guide: Any
    elbo: Any
    optimizer: PyroOptim
    weights: Mapping[str, nn.Parameter]
    loader: Loader
    config: Any
    precision: torch.dtype
    corpus: CorpusLevel | None = None
    kl_names: Mapping[str, str] = field(default_factory=dict)
    warmup: Warmup | None = None
    metrics: Mapping[str, Metric] = field(default_factory=dict)
    steps: int | None = None
    within: Callable[[], AbstractContextManager[object]] = nullcontext
    on_begin: Callable[[int], None] | None = None
    review: Review | None = None

    def __post_init__(self) -> None:
        self.networks, self.trained = joined(self.model, self.guide), [*self.weights.values()]
        self.device = device_of(self.networks)
        guide = no_guide if self.guide is None else self.guide
        self.svi = SVI(self.model, guide, self.optimizer, self._loss, self._loss_and_grads)
        self._has_stepped = False  # shapes, sites and stray parameters need checking only once
        self._resumed_state: dict[str, Any] = {}  # an optimiser takes a weight's at its next step

    def begin(self, step: int) -> None:
        if self.on_begin is not None:
            self.on_begin(step)

    @contextmanager
    def running(self) -> Iterator[None]:
        parts = list(self.networks.modules())
        modes_before = [part.training for part in parts]
        self.networks.train().zero_grad()
        self.model.train(not self.config.trains_guide_alone)
        self._modes = [(part, part.training) for part in parts]
        try:
            with (
                frozen_weights({*self.networks.parameters()} - {*self.trained}),
                without_registering(self.model, self.guide),
                computing_in(self.precision, self.networks),
                sampling_gradients(not self.config.exact_gradients),
                differentiable_rnns(self.model),
                self.elbo.stepped_by_caller() if isinstance(self.elbo, ELBO) else nullcontext(),
            ):
                yield
        finally:
            self.networks.zero_grad()
            for part, was_training in zip(parts, modes_before, strict=True):
                part.training = was_training

    def step(self, documents: Any, step: int, progress: float) -> dict[str, float]:
        self._schedule(step, progress)
        parts = own_micro_batches(documents, self.loader, self.config.micro_batch_size)
        with self._calling(validate=not self._has_stepped):
            self.svi.step(parts)
        pyro_optimizers.advance_schedule(self.optimizer)
        self._has_stepped, figures = True, averages(self._totals)
        if not isinstance(documents, Rows):  # vectors hold no texts
            note_trained_on(self.model, (each for part in parts for each in part.documents))
        if not isinstance(self.elbo, ELBO):
            return figures
        self.elbo.end_step({site: figures.get(name, 0.0) for site, name in self.kl_names.items()})
        names = {site: name.replace("kl_", "beta_", 1) for site, name in self.kl_names.items()}
        betas = self.elbo.betas
        return figures | {name: betas[site] for site, name in names.items() if site in betas}

    def _loss_and_grads(self, model: Any, guide: Any, parts: list[MicroBatch]) -> float:
        """What `SVI.step` calls before the optimiser. Nothing that is not finite gets past it."""
        for weight in self.trained:
            weight.grad = None  # `SVI` leaves zeros, on which a weight that is not used would step
        sums = self._sums(model, guide, parts)
        self._totals = totals = totals_of(sums, self._shared_names)
        words = {name: f'KL of the site "{site}"' for site, name in self.kl_names.items()}
        words |= {"reconstruction": "likelihood of the observed site"}
        for name, total in totals.items():
            if not math.isfinite(total):
                raise FloatingPointError(f"The {words.get(name, name)} is {total}")
        if not self._has_stepped:
            stored = (each for _, each in pyro.get_param_store().named_parameters())
            refuse_strays(stored, self.networks.parameters())
        if not isinstance(self.optimizer, FusedAdamW):  # ours has the weights, and checks them
            finite_gradient_norm(self.weights)
            pyro_optimizers.register(self.weights, self._pyro_names)
        return totals["objective"]

    def _loss(self, model: Any, guide: Any, parts: list[MicroBatch]) -> float:
        return totals_of(self._sums(model, guide, parts), self._shared_names)["objective"]

    def _sums(self, model: Any, guide: Any, parts: list[MicroBatch]) -> list[Sums]:
        """Each micro-batch's terms. If gradients are on, its gradient is added to the weights'."""
        # A micro-batch's noise depends on its number, and not on the process that has it.
        is_whole, found = parts[0].number is None, list[Sums]()
        seed = 0 if is_whole else int(torch.randint(2**62, ()))
        for part in parts:
            with (
                nullcontext()
                if is_whole
                else seeded(derive_seed(seed, part.number or 0), self.device),
                self._parallel.synchronising(is_last=part is parts[-1]),
                CorpusShare(self.corpus, len(part.documents)) if self.corpus else nullcontext(),
                remembering(),
            ):
                compute = partial(self._loss_of_batch, model, guide, part.batch)
                loss = torch.as_tensor(self._parallel(compute))
                if torch.is_grad_enabled():
                    (loss * (self._loss_weight if part.counts else 0.0)).backward()
                sums = self._terms(model, guide, part, loss.detach())
            found.append(sums if part.counts else Sums.fromkeys(sums, 0.0))
        return found

    def _loss_of_batch(self, model: Any, guide: Any, batch: Any) -> Any:
        if isinstance(self.elbo, TraceEnum_ELBO) and not torch.is_grad_enabled():
            return self.elbo.loss(model, guide, batch)  # the other insists on a gradient
        return self.elbo.differentiable_loss(model, guide, batch)

    def _terms(self, model: Any, guide: Any, part: MicroBatch, loss: Tensor) -> Sums:
        """The true ELBO's terms beside the objective, summed over the part's documents."""
        bound: Any = self.elbo
        if not isinstance(bound, Bound):  # Pyro's own keep no terms
            bound = ELBO()
            bound.loss(model, guide, part.batch)
        terms = bound.terms
        if isinstance(self.elbo, TraceTailAdaptive_ELBO):  # it has a gradient, but no value
            loss = -terms.elbo
        kls = summed_by({site: family_among(self.kl_names, site) for site in terms.kl}, terms.kl)
        return {
            **{self.kl_names.get(site, f"kl_{site}"): kl.sum() for site, kl in kls.items()},
            "reconstruction": terms.reconstruction.sum(),
            "objective": loss.sum(),
            "final KL": self.elbo.final_kl if isinstance(self.elbo, ELBO) else 0.0,
            "documents": len(part.documents),
            "tokens": self.loader.token_count(part.documents, part.batch),
        }

    @torch.no_grad()
    def validate(self, groups: Sequence[Any]) -> dict[str, float]:
        most = self.config.micro_batch_size
        draws = 1 if self.guide is None else math.ceil(_VALIDATION_DRAWS / sum(map(len, groups)))
        with (
            seeded(self.config.seed, self.device),  # the same noise, so that steps compare
            self._calling(validate=False),  # weights that have diverged get a score, not an error
            in_mode(self.networks, training=False),
        ):
            batches = [own_micro_batches(group, self.loader, most) for group in groups]
            pair = (self.svi.model, self.svi.guide)
            sums = [each for parts in batches * draws for each in self._sums(*pair, parts)]
            totals = totals_of(sums, self._shared_names)
            figures = averages(totals) | {"score": self._score(totals)}
            figures |= {size: figures[size] // draws for size in ("documents", "tokens")}
            own = [(len(p.documents), p.batch) for parts in batches for p in parts if p.counts]
            figures = with_metrics(figures, self.metrics, self.model, self.guide, own)
        if self._has_stepped:
            pyro_optimizers.advance_schedule(self.optimizer, figures["score"])
        return figures

    def _score(self, totals: Mapping[str, float]) -> float:
        """The objective, but with the beta that training ends at, so that all steps compare."""
        tokens, documents = max(totals["tokens"], 1), totals["documents"]
        if not isinstance(self.elbo, ELBO):
            return totals["objective"] / tokens
        kl = totals["final KL"]
        if self._controller is not None:
            kl = documents * self._controller.cost(kl / documents)
        return (kl - totals["reconstruction"]) / tokens

    @property
    def warmth(self) -> float:
        if not isinstance(self.elbo, ELBO) or self.elbo.rate is not None:
            return 1.0
        betas = [(beta, self.elbo.peak(site)) for site, beta in self.elbo.betas.items()]
        return min((beta / peak for beta, peak in betas if beta < peak), default=1.0)

    @torch.no_grad()
    def latent_gain(self) -> tuple[float, float] | None:
        shared = self.corpus.latents if self.corpus else ()
        if self.guide is None or {*self.kl_names} <= {
            family_among(self.kl_names, k) for k in shared
        }:
            return None
        gain, documents, tokens = 0.0, 0, 0
        with evaluating(self.model, self.guide, self.config.seed), pyro.get_param_store().scope():
            for group in islice(chain(self.loader.valid, self.loader.epoch(0)), _GAIN_GROUPS):
                batch = self.loader.collate(group := group[:_GAIN_DOCUMENTS])
                own = values_of(latents_of(run_sites(self.guide, batch)))
                givens = own, {name: own[name] for name in shared}
                ours, priors = (log_joint(self.model, batch, each)[1].sum() for each in givens)
                gain, documents = gain + float(ours - priors), documents + len(group)
                if (tokens := tokens + self.loader.token_count(group, batch)) >= _GAIN_TOKENS:
                    break
        return gain / documents, tokens / documents

    def state_dict(self) -> dict[str, Tensor]:
        every = {
            name: w
            for name, w in self.networks.named_parameters()
            if w in self.optimizer.optim_objs
        }
        with pyro_optimizers.own_store(every):  # in which the optimiser looks up their names
            pyro_optimizers.register(every, self._pyro_names)
            state = self._resumed_state | self.optimizer.get_state()
        betas = {} if self._controller is None else self._controller.state_dict()
        return pyro_optimizers.packed(state) | prefixed("kl_weights", betas)

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        own = {name: each for name, each in state.items() if not name.startswith("kl_weights.")}
        self.optimizer.optim_objs.clear()  # in case it is the one that trained before the stop
        self.optimizer.set_state(resumed := pyro_optimizers.unpacked(own))
        if not isinstance(self.optimizer, FusedAdamW):
            self._resumed_state = resumed
        if self._controller is not None:
            self._controller.load_state_dict(under("kl_weights", state))

    def _schedule(self, step: int, progress: float) -> None:
        if any(part.training != mode for part, mode in self._modes):  # a callback has changed it
            for part, mode in self._modes:
                part.training = mode
        if isinstance(self.optimizer, FusedAdamW):
            self.optimizer.scale_learning_rates(learning_rate_factor(progress))
        if isinstance(self.elbo, ELBO):
            self.elbo.step = step
        if self.warmup is not None:
            self.warmup.progress = progress

    @contextmanager
    def _calling(self, validate: bool) -> Iterator[None]:
        """What must not hold between two steps, where callbacks and other threads have a turn."""
        with (
            pyro_optimizers.own_store(self.weights),
            pyro.validation_enabled(validate),
            self.within(),
        ):
            yield

    @property
    def _loss_weight(self) -> float:
        """Processes average their gradients, and micro-batches add theirs up to the batch's."""
        if not isinstance(self.optimizer, FusedAdamW):
            return processes.count()  # the gradient of the summed loss, as in a script
        # The clip needs a loss of one size. A batch's own count would favour short documents.
        return processes.count() * self.optimizer.loss_scale / self.loader.typical_tokens

    @property
    def _shared_names(self) -> list[str]:
        return [*self.kl_names.values(), "reconstruction", "objective", "final KL"]

    @property
    def _controller(self) -> KLController | None:
        is_ours = isinstance(self.elbo, ELBO)
        return self.elbo.controller(self.model, self.kl_names) if is_ours else None

    @cached_property
    def _pyro_names(self) -> dict[nn.Parameter, str]:
        methods = (optional_method(each, "pyro_names") for each in (self.guide, self.model))
        return {weight: name for own in methods if own for weight, name in own().items()}

    @cached_property
    def _parallel(self) -> DataParallel:
        """FSDP exchanges the gradients of its shards itself."""
        return DataParallel([w for w in self.trained if not processes.is_sharded(w)], self.device)
