"""A training job: what a model makes its stages from."""

import math
import sys
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

import pyro
import torch
from pyro.optim import PyroOptim
from torch import nn

from ppl_models.data.corpus import Corpus
from ppl_models.errors import InputError
from ppl_models.hardware import pick_precision
from ppl_models.infer.check.faults import GuideError
from ppl_models.infer.check.guide import checked, require_masks_alike, require_valid
from ppl_models.infer.check.sites import model_faults, takes_particles
from ppl_models.infer.mode import collated, device_of, evaluating
from ppl_models.infer.objectives import ELBO
from ppl_models.infer.schedules import Warmup
from ppl_models.infer.structure import Structure, sampled_latents, structure_of
from ppl_models.infer.traces import latents_of, no_guide, run_sites
from ppl_models.protocol import kl_names_of, optional_method
from ppl_models.run import objective as objectives
from ppl_models.run.corpus_level import corpus_level, learns_from_every_document
from ppl_models.run.groups import require_plate_of
from ppl_models.run.held_out import Split, split_for_training
from ppl_models.train.config import NewWeights, TrainConfig
from ppl_models.train.corpus_share import CorpusLevel
from ppl_models.train.loader import Loader, random_groups
from ppl_models.train.optimizer import FusedAdamW, ParamGroup, trained_weights
from ppl_models.train.parallel import wants_sharding
from ppl_models.train.stage import Metric, Review, Stage
from ppl_models.train.svi import SVIStage
from ppl_models.train.weights import joined

T = TypeVar("T")

LOOKED_AT = 64  # documents, of which a short, a middling and a long one check the pair
_COUNTED = 1024  # documents, whose mean length stands for that of all
_BATCH_TOKENS, _LEAST_BATCH, _MOST_BATCH = 1000, 4, 64


class TrainingPlan(NamedTuple):
    """What `TrainingJob.plan` returns."""

    stages: Sequence[Stage]
    data: dict[str, Any]  # describes the data; a run resumes only with the same "identity"
    given: Any  # the training data as the model kept it, if the job has split it
    given_may_win: bool


@dataclass(frozen=True)
class Choices:
    """The objects that the user gave to `fit`. A run cannot store them."""

    objective: Any = None
    optimizer: PyroOptim | None = None
    metrics: Mapping[str, Metric] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if not isinstance(self.optimizer, PyroOptim | None):
            raise InputError(
                'An optimizer is one of Pyro\'s, such as pyro.optim.Adam({"lr": 1e-3}). This is a '
                f"{type(self.optimizer).__name__}."
            )
        if self.optimizer is not None and wants_sharding():
            raise InputError("Under FSDP only our own optimiser works. Leave out optimizer.")
        if not isinstance(self.metrics, Mapping) or not all(map(callable, self.metrics.values())):
            raise InputError("metrics is a dict of functions of the model, the guide and a batch.")

    def described(self) -> dict[str, str | None]:
        made = None if self.optimizer is None else self.optimizer.pt_optim_constructor
        return {
            "own_objective": None if self.objective is None else type(self.objective).__name__,
            "own_optimizer": None if made is None else getattr(made, "__name__", "PyroOptim"),
        }


@dataclass(eq=False)
class TrainingJob:
    """`fit` gives one to a model's `training_plan`, which returns `job.plan(stages)`.

    Attributes:
        model: The model.
        guide: Its guide, or None.
        train: The data as `fit` was given it.
        valid: The validation data as `fit` was given it, or None.
        config: The settings of `fit`.
        choices: The `objective`, `optimizer` and `metrics` that the user gave. The first is also
            the job's own attribute, and is None if the settings describe the objective.
        resuming: Whether training goes on from a checkpoint, whose weights the pair has already.
        decisions: What `decide` has noted, which a run stores.

    Examples:
        >>> class GuideFirst(ppl.LinearGaussian):
        ...     def training_plan(self, job):
        ...         first = job.stage("warm-up", steps=2)
        ...         return job.plan([first, job.stage("main")])
        >>> toy = GuideFirst()
        >>> trained = ppl.fit(toy, ppl.guides.MeanField(toy), toy.sample(20), steps=1)
        >>> [record["stage"] for record in trained.history if record["split"] == "train"]
        ['warm-up', 'warm-up', 'main']
    """

    model: Any  # its own `training_plan` knows its class
    guide: Any
    train: Any
    valid: Any
    config: Any
    choices: Choices = field(default_factory=Choices)
    resuming: bool = False
    decisions: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        # One for all stages, so that each goes on from the betas of the one before.
        self._rate_holder: ELBO | None = None
        self._token_counts: dict[tuple[int, int], int] = {}

    @property
    def objective(self) -> Any:
        return self.choices.objective

    def model_plan(self) -> TrainingPlan:
        """The model's own stages, or else one of SVI."""
        if training_plan := optional_method(self.model, "training_plan"):
            return training_plan(self)
        config = self.config
        require_plate_of(len(self.examples), self.structure.plate.size)
        size = len(self.split.given)
        if self.valid is None and learns_from_every_document(self.guide, self.structure, size):
            asked = config.changed("valid_size", "valid_every", "patience") or self.choices.metrics
            if not self.decide("holds_out", bool(asked)):
                self.split = split_for_training(self.model, self.split.given, None, 0)
        return self.plan([self.stage("guide" if config.trains_guide_alone else "svi")])

    def plan(
        self,
        stages: Sequence[Stage],
        *,
        data: dict[str, Any] | None = None,
        given_may_win: bool = True,
    ) -> TrainingPlan:
        """What a model's `training_plan` returns.

        Args:
            stages: In order. Each but the last has `steps`, and the budget counts the last.
            data: Describes the data, if not the job's own. Resuming needs the same "identity".
            given_may_win: Whether the weights that training starts from are kept if they
                validate best.
        """
        if len({stage.name for stage in stages}) < len(stages):
            raise InputError("Each stage needs a name of its own.")
        for stage in stages:
            if stage.steps is not None and not 0 <= stage.steps < math.inf:
                raise InputError(f"The stage {stage.name} cannot have {stage.steps} steps.")
        if data is not None:
            return TrainingPlan(stages, data, None, given_may_win)
        return TrainingPlan(stages, self.split.description, self.split.given, given_may_win)

    def stage(
        self,
        name: str,
        *,
        steps: int | None = None,
        loader: Loader | None = None,
        param_groups: Mapping[nn.Parameter, ParamGroup] | None = None,
        warming: Collection[str] | None = None,
        within: Callable[[], AbstractContextManager[object]] = nullcontext,
        on_begin: Callable[[int], None] | None = None,
        review: Review | None = None,
        config: TrainConfig | None = None,
        make_objective: objectives.MakeObjective | None = None,
    ) -> SVIStage:
        """A stage of SVI with the job's objective and optimiser.

        Args:
            name: Its name in the history.
            steps: Its greatest length, unless it is the last stage. It ends sooner if its
                validation stops gaining, and keeps its best weights.
            loader: Its batches, if not those of `loader()`.
            param_groups: Which parameters train and how, if not all at the job's learning rate.
            warming: The sites whose beta rises over `kl_warmup`, if not all.
            within: Makes a context in which the model is called.
            on_begin: Is given the step at which the stage begins or resumes.
            review: Is given the history once training has finished, and yields warnings.
            config: Its settings, if they differ from the job's.
            make_objective: Takes `num_particles` and Pyro's other arguments on particles, and
                returns the objective, or None for the usual one. The user's own comes first.
        """
        elbo, warmup = self._checked_objective, None
        if elbo is None:
            elbo = self._described_objective(make_objective)
            warmup = self._warm_up(elbo, self.kl_names if warming is None else warming)
        networks = joined(self.model, self.guide)
        groups = self._usual_groups() if param_groups is None else param_groups
        # A clip would bias the gradient, and so widen the posterior of a latent of the corpus.
        clips = not self._corpus_level.latents
        return SVIStage(
            name=name,
            model=self.model,
            guide=self.guide,
            elbo=elbo,
            optimizer=self.choices.optimizer
            or FusedAdamW(networks, groups, self.precision, clips=clips),
            weights=trained_weights(networks, groups),
            loader=loader or self.loader(),
            config=config or self.config,
            precision=self.precision,
            corpus=self._corpus_level,
            kl_names=self.kl_names,
            warmup=warmup,
            metrics=self.choices.metrics,
            steps=steps,
            within=within,
            on_begin=on_begin,
            review=review,
        )

    def loader(self, batch_size: int | None = None) -> Loader:
        """Batches of the training and validation documents.

        Args:
            batch_size: The documents in a batch, if not the job's number.
        """
        model, training, held_out = self.model, self.split.training, self.split.held_out
        size = batch_size or self.config.batch_size or self.batch_size_for(_BATCH_TOKENS)
        epoch, device = (
            optional_method(model, "epoch") or random_groups,
            device_of(model, self.guide),
        )
        return Loader(
            epoch=lambda seed: epoch(training, size, seed),
            valid=epoch(held_out, size, 0) if held_out else [],
            typical_tokens=size * self._mean_tokens,
            collate=lambda group: collated(model, group, device),
            token_count=lambda group, _: self._tokens_in(group),
        )

    def batch_size_for(self, tokens: int) -> int:
        """The documents that hold about this many tokens."""
        return min(max(round(tokens / self._mean_tokens), _LEAST_BATCH), _MOST_BATCH)

    def decide(self, name: str, value: T) -> T:
        """`value`, or in a resumed run the one that it had when that run began."""
        return self.decisions.setdefault(name, value)

    @cached_property
    def split(self) -> Split:
        """The documents that the model keeps, divided into `training` and `held_out`."""
        most, by_piece = self.config.valid_size, self.decide("by_piece", False)
        return split_for_training(self.model, self.train, self.valid, most, by_piece)

    @cached_property
    def examples(self) -> list[Any]:
        """A few documents, on which the pair is checked."""
        count = optional_method(self.model, "sentence_count") or (lambda _: 0)
        ordered = sorted(self.split.training[:LOOKED_AT], key=count)
        return [ordered[at] for at in sorted({0, len(ordered) // 2, len(ordered) - 1})]

    @cached_property
    def kl_names(self) -> dict[str, str]:
        """The name under which the KL of each latent site, or family of them, is reported."""
        sites = sampled_latents(self.model, self.guide, self._batch)
        return kl_names_of(self.model, (self.structure.sites[name].family for name in sites))

    @cached_property
    def precision(self) -> torch.dtype:
        """That of the large networks. Only our optimiser can scale a loss for float16."""
        chosen = pick_precision(self.config.precision, device_of(self.model, self.guide))
        if chosen != torch.float16 or self.choices.optimizer is None:
            return chosen
        if self.config.precision != "auto":
            raise InputError("An optimizer of your own takes the precision float32 or bfloat16.")
        return torch.float32

    @cached_property
    def _checked_objective(self) -> Any:
        """The user's own objective or None, once the pair has passed its check."""
        config, model, guide, given = self.config, self.model, self.guide, self.objective
        if config.trains_guide_alone and guide is None:
            raise InputError("This model has no guide, so with freeze_model nothing would train.")
        if not self.kl_names and (changed := config.changed_objective()):
            raise InputError(f"This model has no latents, so it has no {changed[0]}.")
        with evaluating(model, guide, 0), pyro.get_param_store().scope():
            if guide is not None and not config.skip_check:
                require_valid(model, guide, self._batch)  # it explains a guide that cannot run
            q = {} if guide is None else latents_of(run_sites(guide, self._batch))
            if given is not None:
                summed_out = [name for name in self.structure.names("enumerated") if name not in q]
                objectives.require_usable(given, config, summed_out)
            elif discrete := [name for name, site in q.items() if site["infer"].get("enumerate")]:
                given = objectives.for_enumerating_guide(config, discrete[0])
            if guide is not None and not config.skip_check:
                allowed: Any = () if objectives.needs_rsample(given) else ["rsample"]
                report = checked(model, guide, self._batch, self.examples, allowed)
                require_masks_alike(model, guide, self._batch, self._larger_batch)
                return objectives.safe_for(given, report)
            if faults := [*model_faults(model, self._batch)]:  # these would make the loss wrong
                raise GuideError(faults[:1])
        return given

    @cached_property
    def _corpus_level(self) -> CorpusLevel:
        pair = self.model, self.guide
        return corpus_level(*pair, self._batch, self.structure, lambda: self.split.training)

    @cached_property
    def structure(self) -> Structure:
        """The model's sites, each with its role and its level."""
        with evaluating(self.model, self.guide, 0), pyro.get_param_store().scope():
            return structure_of(self.model, self._batch)

    def _described_objective(self, make: objectives.MakeObjective | None) -> Any:
        vectorized = False
        if objectives.particles_for(self.config) > 1:
            with evaluating(self.model, self.guide, 0), pyro.get_param_store().scope():
                vectorized = takes_particles(self.model, self.guide or no_guide, self._batch)
        elbo = objectives.described_objective(self.config, self.kl_names, vectorized, make)
        if not isinstance(elbo, ELBO) or elbo.rate is None:
            return elbo
        self._rate_holder = self._rate_holder or elbo
        return self._rate_holder

    def _warm_up(self, elbo: object, sites: Collection[str]) -> Warmup | None:
        """Give the objective its betas. Cycles are for all sites, and a warm-up for these."""
        if not isinstance(elbo, ELBO) or elbo.rate is not None:
            return None
        config = self.config
        warmup = Warmup(config.beta, config.kl_warmup, config.delay(), config.cycles())
        rising = {site for site in self.kl_names if warmup.cycles > 1 or site in sites}
        if rising == {*self.kl_names} or not rising:  # one for all covers auxiliary sites too
            elbo.beta = warmup if rising else config.beta
        else:
            elbo.beta = {site: warmup if site in rising else config.beta for site in self.kl_names}
        return warmup

    def _usual_groups(self) -> dict[nn.Parameter, ParamGroup]:
        networks, usual = joined(self.model, self.guide), self.config.learning_rate
        new = self.config.new_learning_rate if isinstance(self.config, NewWeights) else None
        groups = dict.fromkeys(networks.parameters(), ParamGroup(new or usual, weight_decay=0.0))
        # A model that holds one of its networks has imported transformers, which is slow.
        if modeling := sys.modules.get("transformers.modeling_utils"):
            for part in networks.modules():
                if isinstance(part, modeling.PreTrainedModel):
                    groups |= dict.fromkeys(part.parameters(), ParamGroup(usual))
        return groups

    def _tokens_in(self, documents: Any) -> int:
        count = optional_method(self.model, "token_count")
        if count is None:
            return len(documents)
        if not isinstance(documents, Corpus):
            return int(sum(map(count, documents)))
        counts, total = self._token_counts, 0  # counting again in each epoch slows a small model
        for document in documents:
            if (key := (document.row, document.digest)) not in counts:
                counts[key] = int(count(document))
            total += counts[key]
        return total

    @cached_property
    def _mean_tokens(self) -> float:
        some = self.split.training[:: math.ceil(len(self.split.training) / _COUNTED)]
        return max(self._tokens_in(some), 1) / len(some)

    def _larger_batch(self) -> Any:
        documents = self.split.training[:LOOKED_AT]
        return collated(self.model, documents, device_of(self.model, self.guide))

    @cached_property
    def _batch(self) -> Any:
        return collated(self.model, self.examples, device_of(self.model, self.guide))
