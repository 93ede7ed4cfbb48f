"""The stage that trains a model and its guide with Pyro's SVI."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property
from itertools import count, islice
from typing import Any, NamedTuple

import pyro
import torch
from pyro.infer import SVI
from torch import Tensor, nn

from ppl_models.hardware import pick_precision
from ppl_models.infer.elbo import ELBO
from ppl_models.infer.mode import in_mode
from ppl_models.nets.precision import allow_precision
from ppl_models.seeding import derive_seed, seeded
from ppl_models.train.kl_weights import KLWeights
from ppl_models.train.objective import Objective
from ppl_models.train.optimiser import WEIGHT_DECAY, FusedAdamW
from ppl_models.train.options import Training
from ppl_models.train.weights import prefixed, under

_RATE_WARMUP = 0.05  # the share of a stage in which the learning rates rise


class Feed(NamedTuple):
    """A stage's data, as lists of documents. The model's `collate` makes batches of them."""

    epoch: Callable[[int], Any]  # from a seed; it has a length, and can be iterated
    valid: Sequence[Any]
    typical_tokens: float  # in a batch, on average


class SVIStage:
    """elbo: any Pyro ELBO that has `differentiable_loss`.

    kl_names: the metric's name for each site's KL.
    kl_weights: what sets the ELBO's beta, or None to leave it alone.
    rates: the peak learning rate of each parameter that trains.
    within: a context in which the model is called.
    on_begin: what `begin` does.
    """

    def __init__(
        self,
        name: str,
        model: Any,
        guide: nn.Module | None,
        elbo: Any,
        feed: Feed,
        kl_names: dict[str, str],
        kl_weights: KLWeights | None,
        rates: Mapping[nn.Parameter, float],
        options: Training,
        steps: int | None = None,
        within: Callable[[], AbstractContextManager[object]] = nullcontext,
        weight_decay: float = WEIGHT_DECAY,
        on_begin: Callable[[int], None] = lambda _: None,
    ) -> None:
        self.name, self.steps, self.within, self.on_begin = name, steps, within, on_begin
        self.model, self.feed, self.options = model, feed, options
        self.kl_names, self.kl_weights = kl_names, kl_weights
        self.precision = pick_precision(options.precision, model.device)
        self.objective = Objective(model, guide, elbo)
        self.optimiser = FusedAdamW(_rate_groups(self.objective, rates), weight_decay)
        self.svi = SVI(model, guide, self.optimiser, self._loss, self._loss_and_grads)
        self._totals: dict[str, float] = {}  # of the last batch
        self._checked = False

    @cached_property
    def steps_per_epoch(self) -> int:
        return len(self.feed.epoch(0))

    def begin(self, step: int) -> None:
        self.on_begin(step)

    def batches(self, start: int) -> Iterator[Any]:
        first, done = divmod(start, self.steps_per_epoch)
        for number in count(first):
            groups = self.feed.epoch(derive_seed(self.options.seed, "epoch", number))
            yield from map(self.model.collate, islice(groups, done * (number == first), None))

    def schedule(self, step: int, progress: float) -> None:
        rise = 0.1 + progress / _RATE_WARMUP
        self.optimiser.scale_rates(min(1.0, rise, (1 - progress) / (1 - _RATE_WARMUP)))
        if isinstance(elbo := self.objective.elbo, ELBO):
            elbo.step = step
            if self.kl_weights is not None:
                betas = self.kl_weights.betas(progress)
                # One number where it can be, since that also covers a guide's auxiliary sites.
                alike = set(betas.values())
                elbo.beta = alike.pop() if len(alike) == 1 else betas

    def step(self, batch: Any) -> dict[str, float]:
        with (
            pyro.get_param_store().scope(),  # the user's store is neither read nor changed
            pyro.validation_enabled(not self._checked),  # shapes and sites need checking once
            allow_precision(self.precision),
            in_mode(self.objective, training=True),
            self.within(),
        ):
            self.model.train(not self.options.freeze_model)
            self.svi.step(batch)
        self._checked = True
        metrics, elbo = _averages(self._totals), self.objective.elbo
        if self.kl_weights is not None:
            self.kl_weights.observe({site: metrics[name] for site, name in self.kl_names.items()})
        if isinstance(elbo, ELBO):
            for site, name in self.kl_names.items():
                metrics[name.replace("kl_", "beta_")] = elbo.betas[site]
        return metrics

    @torch.no_grad()
    def validate(self) -> dict[str, float] | None:
        if not self.feed.valid:
            return None
        totals: Counter[str] = Counter()
        with (
            seeded(self.options.seed, self.model.device),  # the same noise, so that steps compare
            pyro.get_param_store().scope(),
            allow_precision(self.precision),
            in_mode(self.objective, training=False),
            self.within(),
        ):
            for batch in map(self.model.collate, self.feed.valid):
                self._loss(self.model, self.objective.guide, batch)
                totals.update(self._totals)
        metrics = _averages(totals)
        return metrics | {"score": self._score(metrics)}

    def state_dict(self) -> dict[str, Tensor]:
        betas = {} if self.kl_weights is None else self.kl_weights.state_dict()
        return self.optimiser.state_dict() | prefixed("kl_weights", betas)

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        self.optimiser.load_state_dict(state)
        if self.kl_weights is not None:
            self.kl_weights.load_state_dict(under("kl_weights", state))

    def _score(self, metrics: Mapping[str, float]) -> float:
        """The objective, but with the beta that training ends at, so that all steps compare."""
        if not isinstance(elbo := self.objective.elbo, ELBO):
            return metrics["objective"]
        kl = {site: metrics[name] for site, name in self.kl_names.items()}
        if self.kl_weights is None:
            cost = sum(elbo.peak(site) * kl[site] for site in kl)
        else:
            cost = self.kl_weights.cost(sum(kl.values()))
        return (
            metrics["loss"] + (cost - sum(kl.values())) * metrics["documents"] / metrics["tokens"]
        )

    def _loss(self, model: Any, guide: Any, batch: Any) -> Tensor:
        loss, value, terms = self.objective(batch)
        kl = {self.kl_names.get(site, f"kl_{site}"): each for site, each in terms.kl.items()}
        named = {**kl, "reconstruction": terms.reconstruction, "objective": value}
        sums = torch.stack([each.sum() for each in named.values()]).tolist()
        self._totals = dict(zip(named, sums, strict=True))
        self._totals |= {"documents": len(batch), "tokens": batch.token_count}
        # Over a constant, not this batch's count, which would make short documents weigh more.
        return loss / self.feed.typical_tokens

    def _loss_and_grads(self, model: Any, guide: Any, batch: Any) -> Tensor:
        loss = self._loss(model, guide, batch)
        for name, total in self._totals.items():
            if not math.isfinite(total):
                raise FloatingPointError(f"The {name} is {total}")
        loss.backward()
        return loss


def _averages(totals: Mapping[str, Any]) -> dict[str, float]:
    """`loss`, the true negative ELBO, and `objective` are in nats a token; terms a document."""
    sizes = {name: totals[name] for name in ("documents", "tokens")}
    kl = {name: total for name, total in totals.items() if name.startswith("kl_")}
    terms = {**kl, "reconstruction": totals["reconstruction"]}
    return {
        "loss": (sum(kl.values()) - totals["reconstruction"]) / sizes["tokens"],
        "objective": totals["objective"] / sizes["tokens"],
        **{name: total / sizes["documents"] for name, total in terms.items()},
        **sizes,
    }


def _rate_groups(
    networks: nn.Module, rates: Mapping[nn.Parameter, float]
) -> list[tuple[dict[str, nn.Parameter], float]]:
    groups: dict[float, dict[str, nn.Parameter]] = defaultdict(dict)
    for name, parameter in networks.named_parameters():
        if parameter.requires_grad and parameter in rates:
            groups[rates[parameter]][name] = parameter
    return [(named, rate) for rate, named in groups.items()]
