"""The stage that trains a model and its guide with Pyro's SVI."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property
from itertools import chain
from typing import Any, NamedTuple

import pyro
import torch
from pyro.infer import SVI
from pyro.infer.util import torch_item
from torch import Tensor, nn

from ppl_models import processes
from ppl_models.hardware import pick_precision
from ppl_models.infer.elbo import ELBO
from ppl_models.infer.mode import in_mode
from ppl_models.nets.precision import allow_precision
from ppl_models.seeding import derive_seed, seeded
from ppl_models.train.feed import Feed
from ppl_models.train.kl_weights import KLWeights
from ppl_models.train.objective import Objective
from ppl_models.train.optimiser import FusedAdamW, Pace, rate_factor
from ppl_models.train.options import Training
from ppl_models.train.weights import prefixed, under

# Over all its documents. With fewer, the luck of the draw would choose the best weights.
_VALIDATION_DRAWS = 16


class Part(NamedTuple):
    """What one pass takes of a step's documents. `number` is None if that is all of them."""

    batch: Any
    number: int | None


class SVIStage:
    """elbo: any Pyro ELBO that has `differentiable_loss`.

    kl_names: the metric's name for each site's KL.
    kl_weights: what sets the ELBO's beta, or None to leave it alone.
    paces: that of each parameter that trains.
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
        paces: Mapping[nn.Parameter, Pace],
        options: Training,
        steps: int | None = None,
        within: Callable[[], AbstractContextManager[object]] = nullcontext,
        on_begin: Callable[[int], None] = lambda _: None,
    ) -> None:
        self.name, self.steps, self.within, self.on_begin = name, steps, within, on_begin
        self.model, self.feed, self.options = model, feed, options
        self.kl_names, self.kl_weights = kl_names, kl_weights
        self.precision = pick_precision(options.precision, model.device)
        self.objective = Objective(model, guide, elbo)
        self.optimiser = FusedAdamW(_by_pace(self.objective, paces))
        self.svi = SVI(model, guide, self.optimiser, self._loss, self._loss)
        self._totals: dict[str, float] = {}  # of the last step
        self._betas: dict[str, float] = {}
        self._checked = False

    @cached_property
    def steps_per_epoch(self) -> int:
        return len(self.feed.epoch(0))

    def begin(self, step: int) -> None:
        self.on_begin(step)

    def batches(self, start: int) -> Iterator[list[Part]]:
        groups = self.feed.from_step(start, self.steps_per_epoch, self.options.seed)
        return map(self._own_parts, groups)

    def schedule(self, step: int, progress: float) -> None:
        self.optimiser.scale_rates(rate_factor(progress))
        if isinstance(elbo := self.objective.elbo, ELBO):
            elbo.step = step
            if self.kl_weights is not None:
                betas = self.kl_weights.betas(progress)
                # One number where it can be, since that also covers a guide's auxiliary sites.
                alike = set(betas.values())
                elbo.beta = alike.pop() if len(alike) == 1 else betas

    def step(self, batch: list[Part]) -> dict[str, float]:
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
        metrics = _averages(self._totals)
        if self.kl_weights is not None:
            self.kl_weights.observe({site: metrics[name] for site, name in self.kl_names.items()})
        for site, name in self.kl_names.items() if self._betas else ():
            metrics[name.replace("kl_", "beta_")] = self._betas[site]
        return metrics

    @torch.no_grad()
    def validate(self) -> dict[str, float] | None:
        if not self.feed.valid:
            return None
        with (
            seeded(self.options.seed, self.model.device),  # the same noise, so that steps compare
            pyro.get_param_store().scope(),
            pyro.validation_enabled(False),  # weights that have diverged get a score, not an error
            allow_precision(self.precision),
            in_mode(self.objective, training=False),
            self.within(),
        ):
            groups = [self._own_parts(group) for group in self.feed.valid]
            documents = sum(map(self.feed.size, self.feed.valid))
            draws = 1 if self.objective.guide is None else math.ceil(_VALIDATION_DRAWS / documents)
            sums = [each for parts in groups * draws for each in self._sums(parts)]
        metrics = _averages(_added(sums))
        metrics |= {size: metrics[size] // draws for size in ("documents", "tokens")}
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

    def _own_parts(self, group: Any) -> list[Part]:
        size, shares = self.feed.size(group), processes.count()
        most = self.options.micro_batch_size or size
        parts = min(size, shares * math.ceil(size / (shares * most)))
        if parts == 1 and shares == 1:
            return [Part(self.model.collate(group), None)]
        return [
            Part(self.model.collate(self.feed.cut(group, slice(number, None, parts))), number)
            for number in range(parts)[processes.own_share()]
        ]

    def _sums(self, parts: list[Part]) -> list[dict[str, Any]]:
        """Each part's terms. Where gradients are on, the part's is added to the weights'."""
        found, elbo = [], self.objective.elbo
        step = getattr(elbo, "step", 0)
        # A part's noise depends on its number, and not on the process that has it.
        whole = [part.number for part in parts] == [None]
        seed = 0 if whole else int(torch.randint(2**62, ()))
        for batch, number in parts:
            if isinstance(elbo, ELBO):
                elbo.step = step
            with seeded(None if number is None else derive_seed(seed, number), self.model.device):
                loss, value, terms = self.objective(batch)
            if torch.is_grad_enabled():
                # Over a constant, not this batch's count, which would make short documents weigh
                # more. So the parts' gradients add up to the whole batch's.
                (loss / self.feed.typical_tokens).backward()
            kl = {self.kl_names.get(site, f"kl_{site}"): each for site, each in terms.kl.items()}
            named = {**kl, "reconstruction": terms.reconstruction, "objective": value}
            sizes = {"documents": len(batch), "tokens": batch.token_count}
            found.append({name: each.sum() for name, each in named.items()} | sizes)
        return found

    def _described(self, term: str) -> str:
        sites = {name: f'KL of the site "{site}"' for site, name in self.kl_names.items()}
        return (sites | {"reconstruction": "likelihood of the observed site"}).get(term, term)

    def _loss(self, model: Any, guide: Any, parts: list[Part]) -> float:
        """SVI's `loss_and_grads`, for the batch that all processes' parts make up."""
        try:
            self._totals = _added(self._sums(parts))
            for name, total in self._totals.items():
                if not math.isfinite(total):
                    raise FloatingPointError(f"The {self._described(name)} is {total}")
        except BaseException:
            self.objective.zero_grad()
            raise
        processes.sum_gradients([*self.optimiser.named.values()])
        # From the first process, since another may have had no part of a small batch.
        self._betas = processes.gathered(getattr(self.objective.elbo, "betas", {}))[0]
        return self._totals["objective"]


def _added(sums: Sequence[Mapping[str, Any]]) -> dict[str, float]:
    """Over these and those of the other processes. Here a step waits for its device."""
    totals: Counter[str] = Counter()
    own = [{name: torch_item(value) for name, value in each.items()} for each in sums]
    for each in chain.from_iterable(processes.gathered(own)):
        totals.update(each)
    return dict(totals)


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


def _by_pace(
    networks: nn.Module, paces: Mapping[nn.Parameter, Pace]
) -> list[tuple[dict[str, nn.Parameter], Pace]]:
    groups: dict[Pace, dict[str, nn.Parameter]] = defaultdict(dict)
    for name, parameter in networks.named_parameters():
        if parameter.requires_grad and parameter in paces:
            groups[paces[parameter]][name] = parameter
    return [(named, pace) for pace, named in groups.items()]
