"""The stage that trains a model and its guide by stochastic variational inference."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from functools import cached_property, partial
from itertools import chain, islice
from typing import Any, NamedTuple

import pyro
import torch
from pyro.infer import TraceTailAdaptive_ELBO
from pyro.infer.util import torch_item
from torch import Tensor, nn

from ppl_models import processes
from ppl_models.data.corpus import Corpus
from ppl_models.data.vectors import Rows
from ppl_models.hardware import pick_precision
from ppl_models.infer.mode import (
    computing_in,
    device_of,
    differentiable_rnns,
    frozen_weights,
    in_mode,
    note_trained_on,
    sampling_gradients,
    without_registering,
)
from ppl_models.infer.objectives import ELBO, Bound
from ppl_models.infer.terms import log_joint
from ppl_models.infer.traces import no_guide, run_sites, values_of
from ppl_models.seeding import derive_seed, seeded
from ppl_models.train.config import TrainConfig
from ppl_models.train.kl_weights import KLWeights
from ppl_models.train.loader import Loader
from ppl_models.train.optimizer import FusedAdamW, ParamGroup, learning_rate_factor, refuse_strays
from ppl_models.train.parallel import DataParallel
from ppl_models.train.weights import joined, prefixed, under

# Over all its documents. With fewer, the luck of the draw would choose the best weights.
_VALIDATION_DRAWS = 16
_GAIN_GROUPS, _GAIN_DOCUMENTS, _GAIN_TOKENS = 8, 4, 800  # the most that `latent_gain` looks at


class MicroBatch(NamedTuple):
    """What one pass takes of a step's documents. `number` is None if that is all of them."""

    documents: Any
    batch: Any
    number: int | None
    counts: bool = True  # False for a copy that only keeps this process in step with the others


@dataclass(eq=False)
class SVIStage:
    """Each step differentiates a Pyro ELBO on one group of documents, and takes a step of AdamW.

    Attributes:
        elbo: Any Pyro ELBO that has `differentiable_loss`.
        param_groups: The learning rate and weight decay of each parameter that trains.
        kl_names: The metric's name for each site's KL.
        kl_weights: What sets the ELBO's beta, or None to leave it alone.
        steps: Its length, unless it is the last stage.
        within: A context in which the model is called.
        on_begin: Is given the step at which the stage begins, or resumes.
    """

    name: str
    model: Any
    guide: Any
    elbo: Any
    loader: Loader
    param_groups: Mapping[nn.Parameter, ParamGroup]
    config: TrainConfig
    kl_names: Mapping[str, str] = field(default_factory=dict)
    kl_weights: KLWeights | None = None
    steps: int | None = None
    within: Callable[[], AbstractContextManager[object]] = nullcontext
    on_begin: Callable[[int], None] | None = None

    def __post_init__(self) -> None:
        self.networks = joined(self.model, self.guide)
        self.device = device_of(self.networks)
        self.precision = pick_precision(self.config.precision, self.device)
        self.optimizer = FusedAdamW(self.networks, self.param_groups, precision=self.precision)
        self._held = [w for w, group in self.param_groups.items() if not group.learning_rate]
        self._is_checked = False  # shapes, sites and stray parameters need checking once

    @cached_property
    def steps_per_epoch(self) -> int:
        return len(self.loader.epoch(0))

    @cached_property
    def _parallel(self) -> DataParallel:
        """FSDP exchanges the gradients of its shards itself."""
        trained = self.optimizer.named.values()
        return DataParallel([w for w in trained if not processes.is_sharded(w)], self.device)

    def begin(self, step: int) -> None:
        if self.on_begin is not None:
            self.on_begin(step)

    def batches(self, start: int) -> Iterator[list[MicroBatch]]:
        groups = self.loader.from_step(start, self.steps_per_epoch, self.config.seed)
        return map(self._own_micro_batches, groups)

    def schedule(self, step: int, progress: float) -> None:
        self.optimizer.scale_learning_rates(learning_rate_factor(progress))
        if isinstance(self.elbo, ELBO):
            self.elbo.step = step
            if self.kl_weights is not None and (betas := self.kl_weights.betas(progress)):
                # One number where it can be, since that also covers a guide's auxiliary sites.
                alike = set(betas.values())
                self.elbo.beta = alike.pop() if len(alike) == 1 else betas

    def step(self, batch: list[MicroBatch]) -> dict[str, float]:
        with (
            pyro.get_param_store().scope(),  # the user's store is neither read nor changed
            without_registering(self.model, self.guide),
            pyro.validation_enabled(not self._is_checked),
            computing_in(self.precision, self.networks),
            in_mode(self.networks, training=True),
            sampling_gradients(),
            frozen_weights(self._held),
            self.within(),
        ):
            self.model.train(not getattr(self.config, "freeze_model", False))
            try:
                with differentiable_rnns(self.model):
                    totals = _added(self._sums(batch), self.kl_names.values())
                self._require_finite(totals)
                if not self._is_checked:
                    stored = (each for _, each in pyro.get_param_store().named_parameters())
                    refuse_strays(stored, self.networks.parameters())
            except BaseException:
                self.networks.zero_grad()
                raise
            self.optimizer.step()
        self._is_checked = True
        note_trained_on(self.model, (each for part in batch for each in _texts(part.documents)))
        metrics = _averages(totals)
        if self.kl_weights is not None:
            self.kl_weights.observe(
                {site: metrics.get(name, 0.0) for site, name in self.kl_names.items()}
            )
        betas = getattr(self.elbo, "betas", {})
        names = {site: name.replace("kl_", "beta_", 1) for site, name in self.kl_names.items()}
        return metrics | {name: betas[site] for site, name in names.items() if site in betas}

    @torch.no_grad()
    def validate(self) -> dict[str, float] | None:
        if not self.loader.valid:
            return None
        with (
            seeded(self.config.seed, self.device),  # the same noise, so that steps compare
            pyro.get_param_store().scope(),
            pyro.validation_enabled(False),  # weights that have diverged get a score, not an error
            computing_in(self.precision, self.networks),
            in_mode(self.networks, training=False),
            frozen_weights(self._held),
            self.within(),
        ):
            groups = [self._own_micro_batches(group) for group in self.loader.valid]
            documents = sum(map(len, self.loader.valid))
            draws = 1 if self.guide is None else math.ceil(_VALIDATION_DRAWS / documents)
            sums = [each for parts in groups * draws for each in self._sums(parts)]
        metrics = _averages(totals := _added(sums, self.kl_names.values()))
        metrics |= {size: metrics[size] // draws for size in ("documents", "tokens")}
        return metrics | {"score": self._score(metrics, totals["floored"] / totals["documents"])}

    @torch.no_grad()
    def latent_gain(self) -> tuple[float, float] | None:
        if self.guide is None:
            return None
        gain, documents, tokens = 0.0, 0, 0
        with (
            seeded(self.config.seed, self.device),
            pyro.get_param_store().scope(),
            in_mode(self.networks, training=False),
        ):
            for group in islice(chain(self.loader.valid, self.loader.epoch(0)), _GAIN_GROUPS):
                batch = self.loader.collate(group := group[:_GAIN_DOCUMENTS])
                own = values_of(run_sites(self.guide, batch))
                ours, priors = (log_joint(self.model, batch, each)[1].sum() for each in (own, {}))
                gain, documents = gain + float(ours - priors), documents + len(group)
                if (tokens := tokens + self.loader.token_count(group, batch)) >= _GAIN_TOKENS:
                    break
        return gain / documents, tokens / documents

    def state_dict(self) -> dict[str, Tensor]:
        betas = {} if self.kl_weights is None else self.kl_weights.state_dict()
        return self.optimizer.state_dict() | prefixed("kl_weights", betas)

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        self.optimizer.load_state_dict(state)
        if self.kl_weights is not None:
            self.kl_weights.load_state_dict(under("kl_weights", state))

    def _score(self, metrics: Mapping[str, float], floored_kl: float) -> float:
        """The objective, but with the beta that training ends at, so that all steps compare."""
        if not isinstance(self.elbo, ELBO):
            return metrics["objective"]
        kl = {site: metrics.get(name, 0.0) for site, name in self.kl_names.items()}
        if (weights := self.kl_weights or self.elbo.controller(self.model, kl)) is None:
            cost = sum(self.elbo.peak(site) * kl[site] for site in kl)
        else:
            cost = weights.cost(floored_kl)
        return (
            metrics["loss"] + (cost - sum(kl.values())) * metrics["documents"] / metrics["tokens"]
        )

    def _own_micro_batches(self, group: Any) -> list[MicroBatch]:
        size, shares = len(group), processes.count()
        most = getattr(self.config, "micro_batch_size", None) or size
        count = min(size, shares * math.ceil(size / (shares * most)))
        if count == 1 and shares == 1:
            return [self._micro_batch(group, None)]
        # Every process takes as many passes, since each pass may exchange weights or gradients.
        numbers = range(shares * math.ceil(count / shares))[processes.own_share()]
        parts = {n: group[n::count] if n < count else group[:1] for n in numbers}
        return [self._micro_batch(each, n, n < count) for n, each in parts.items()]

    def _micro_batch(self, documents: Any, number: int | None, counts: bool = True) -> MicroBatch:
        if isinstance(documents, Corpus):  # a prepared one would read its file at every pass
            documents = Corpus(list(documents))
        return MicroBatch(documents, self.loader.collate(documents), number, counts)

    def _sums(self, parts: list[MicroBatch]) -> list[dict[str, Any]]:
        """Each micro-batch's terms. If gradients are on, its gradient is added to the weights'."""
        found, elbo, guide = [], self.elbo, no_guide if self.guide is None else self.guide
        step = getattr(elbo, "step", 0)
        # A micro-batch's noise depends on its number, and not on the process that has it.
        whole = [part.number for part in parts] == [None]
        seed = 0 if whole else int(torch.randint(2**62, ()))
        # Over a constant, not this batch's count, which would make short documents weigh more. So
        # the micro-batches' gradients add up to the whole batch's. Processes average theirs.
        weight = self.optimizer.loss_scale * processes.count() / self.loader.typical_tokens
        for at, (documents, batch, number, counts) in enumerate(parts, 1):
            if isinstance(elbo, ELBO):
                elbo.step = step
            with (
                seeded(None if number is None else derive_seed(seed, number), self.device),
                self._parallel.synchronising(at == len(parts)),
            ):
                compute = partial(elbo.differentiable_loss, self.model, guide, batch)
                loss = torch.as_tensor(self._parallel(compute))
                if torch.is_grad_enabled():
                    (counts * weight * loss).backward()
                if not isinstance(true := elbo, Bound):  # Pyro's own keep no terms
                    (true := ELBO()).loss(self.model, guide, batch)
            terms: Any = true.terms
            # The tail-adaptive objective has a gradient, but no value.
            value = -terms.elbo if isinstance(elbo, TraceTailAdaptive_ELBO) else loss.detach()
            kl = {self.kl_names.get(site, f"kl_{site}"): each for site, each in terms.kl.items()}
            named = {**kl, "reconstruction": terms.reconstruction, "objective": value}
            sizes = {
                "documents": len(documents),
                "tokens": self.loader.token_count(documents, batch),
            }
            named["floored"] = torch.as_tensor(getattr(elbo, "floored_kl", 0.0))
            sums = {name: each.sum() for name, each in named.items()} | sizes
            found.append(sums if counts else dict.fromkeys(sums, 0))
        return found

    def _require_finite(self, totals: Mapping[str, float]) -> None:
        words = {name: f'KL of the site "{site}"' for site, name in self.kl_names.items()}
        words |= {"reconstruction": "likelihood of the observed site"}
        for name, total in totals.items():
            if not math.isfinite(total):
                raise FloatingPointError(f"The {words.get(name, name)} is {total}")


def _texts(documents: Any) -> Any:
    """A batch of vectors holds no texts, so it need not be taken apart."""
    return () if isinstance(documents, Rows) else documents


def _added(sums: Sequence[Mapping[str, Any]], kl_names: Iterable[str]) -> dict[str, float]:
    """Over these and those of the other processes. Here a step waits for its device."""
    totals: Counter[str] = Counter()
    for each in sums:
        totals.update({name: torch_item(value) for name, value in each.items()})
    added: dict[str, Any] = dict(totals)
    if processes.count() > 1:
        usual = [*kl_names, "reconstruction", "objective", "floored", "documents", "tokens"]
        others = {name: total for name, total in totals.items() if name not in usual}
        *values, any_others = processes.summed([*(totals[name] for name in usual), len(others)])
        added = dict(zip(usual, values, strict=True))
        for own in processes.gathered(others) if any_others else ():  # sites that only some have
            added |= {name: added.get(name, 0.0) + total for name, total in own.items()}
    return added | {size: round(added[size]) for size in ("documents", "tokens")}


def _averages(totals: Mapping[str, Any]) -> dict[str, float]:
    """`loss`, the true negative ELBO, and `objective` are in nats a token; terms a document."""
    sizes = {name: totals[name] for name in ("documents", "tokens")}
    kl = {name: total for name, total in totals.items() if name.startswith("kl_")}
    terms, tokens = {**kl, "reconstruction": totals["reconstruction"]}, max(sizes["tokens"], 1)
    return {
        "loss": (sum(kl.values()) - totals["reconstruction"]) / tokens,
        "objective": totals["objective"] / tokens,
        **{name: total / sizes["documents"] for name, total in terms.items()},
        **sizes,
    }
