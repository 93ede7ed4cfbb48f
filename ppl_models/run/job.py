"""`TrainingJob`: what `fit` has been asked to do, and the parts from which a model plans it."""

import math
import warnings
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pyro
import torch
from pyro.infer import Trace_ELBO, TraceEnum_ELBO, TraceMeanField_ELBO
from pyro.infer.autoguide import AutoGuide
from torch import nn

from ppl_models.errors import InputError
from ppl_models.infer.check.faults import GuideError
from ppl_models.infer.check.guide import checked
from ppl_models.infer.check.sites import model_faults, takes_particles
from ppl_models.infer.mode import collated, device_of, evaluating
from ppl_models.infer.objectives import ELBO, IWAE, Bound
from ppl_models.infer.schedules import KLController, kl_targets
from ppl_models.infer.traces import asks_for_enumeration, latents_of, no_guide, run_sites
from ppl_models.run.held_out import Split, split_for_training
from ppl_models.run.protocol import (
    CountsTokens,
    GroupsDocuments,
    MakesObjective,
    Model,
    kl_names_of,
)
from ppl_models.train.completed import Completed, Past
from ppl_models.train.config import SVIConfig, TrainConfig
from ppl_models.train.kl_weights import Scheduled
from ppl_models.train.loader import Loader, shuffled_groups
from ppl_models.train.optimizer import ParamGroup
from ppl_models.train.stage import Stage
from ppl_models.train.svi import SVIStage
from ppl_models.train.weights import joined

_LOOKED_AT = 32  # documents, of which the check takes those with the most and fewest sentences
_COUNTED = 4096  # documents, for the typical number of tokens
_IWAE_PARTICLES = 4


class TrainingPlan(NamedTuple):
    """What `TrainingJob.plan` returns."""

    stages: Sequence[Stage]
    data: dict[str, Any]  # describes the data; a run resumes only with the same "identity"
    basis: Completed | None = None  # what the stages add to, if they start some things anew
    given_may_win: bool = True  # see `Loop`


@dataclass(eq=False)
class TrainingJob:
    """`fit` gives one to a model's `training_plan`, which returns `job.plan(stages)`.

    Attributes:
        model: The model.
        guide: Its guide, or None.
        train: The data as `fit` was given it.
        valid: The validation data as `fit` was given it, or None.
        config: The settings of `fit`.
        past: What the model's stages had done before, and whether this run is being resumed.
        objective: The user's own Pyro ELBO, or None.
        by_piece: Whether a resumed run was validated on pieces, and not on whole documents.

    Examples:
        >>> class GuideFirst(ppl.LinearGaussian):
        ...     def training_plan(self, job):
        ...         first = job.stage("warm-up", steps=2, warming=["z"])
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
    past: Past
    objective: Any = None
    by_piece: bool = False

    def plan(
        self,
        stages: Sequence[Stage],
        *,
        data: dict[str, Any] | None = None,
        basis: Completed | None = None,
        given_may_win: bool = True,
    ) -> TrainingPlan:
        """What a model's `training_plan` returns.

        Args:
            stages: In order. Each but the last has `steps`, and the budget counts the last.
            data: Describes the data, if not the job's own. Resuming needs the same "identity".
            basis: The earlier training that the stages add to, if they start some things anew.
            given_may_win: Whether the weights that training starts from are kept if they
                validate best.
        """
        if len({stage.name for stage in stages}) < len(stages):
            raise InputError("Each stage needs a name of its own.")
        for stage in stages:
            if stage.steps is not None and not 0 <= stage.steps < math.inf:
                raise InputError(f"The stage {stage.name} cannot have {stage.steps} steps.")
        return TrainingPlan(stages, data or self.split.description, basis, given_may_win)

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
        config: TrainConfig | None = None,
    ) -> SVIStage:
        """A stage of SVI with the job's objective.

        Args:
            name: Its name in the history.
            steps: Its length, unless it is the last stage.
            loader: Its batches, if not those of `loader()`.
            param_groups: How each parameter trains, if not all at the job's learning rate.
            warming: The sites whose beta rises over `kl_warmup`, if not all.
            within: Makes a context in which the model is called.
            on_begin: Is given the step at which the stage begins or resumes.
            config: Its settings, if they differ from the job's.
        """
        elbo, weights = self.elbo, None
        if self.objective is None and self.config.objective == "elbo":
            rising = self.kl_names if warming is None else warming
            weights = self._controller or Scheduled(self.config, self.kl_names, rising)
        return SVIStage(
            name,
            self.model,
            self.guide,
            elbo,
            loader or self.loader(),
            self._param_groups() if param_groups is None else param_groups,
            config or self.config,
            self.kl_names,
            weights,
            steps,
            within,
            on_begin,
        )

    def loader(self, batch_size: int | None = None) -> Loader:
        """Batches of the training and validation documents.

        Args:
            batch_size: The documents in a batch, if not the job's number.
        """
        model, (_, training, held_out, _) = self.model, self.split
        size, device = batch_size or self.config.batch_size, device_of(model, self.guide)
        epoch = model.epoch if isinstance(model, GroupsDocuments) else _random_groups
        count = model.token_count if isinstance(model, CountsTokens) else lambda _: 1
        some = training[:: -(-len(training) // _COUNTED)]
        return Loader(
            epoch=lambda seed: epoch(training, size, seed),
            valid=epoch(held_out, size, 0) if held_out else [],
            typical_tokens=size * max(sum(map(count, some)), 1) / len(some),
            collate=lambda group: collated(model, group, device),
            token_count=lambda group, _: int(sum(map(count, group))),
        )

    @cached_property
    def split(self) -> Split:
        """The documents that the model keeps, divided into `training` and `held_out`."""
        most = self.config.valid_size
        return split_for_training(self.model, self.train, self.valid, most, self.by_piece)

    @cached_property
    def examples(self) -> list[Any]:
        """A few documents, on which the pair is checked."""
        count = getattr(self.model, "sentence_count", lambda _: 0)
        ordered = sorted(self.split.training[:_LOOKED_AT], key=count)
        return [ordered[at] for at in sorted({0, len(ordered) // 2, len(ordered) - 1})]

    @cached_property
    def kl_names(self) -> dict[str, str]:
        """The metric's name for the KL of each latent site that the guide samples."""
        return kl_names_of(self.model, sampled_latents(self.model, self.guide, self._batch))

    @cached_property
    def elbo(self) -> Any:
        """The Pyro ELBO to minimise, once the pair has passed its check."""
        config, model, guide = self.config, self.model, self.guide
        if config.freeze_model and guide is None:
            raise InputError("This model has no guide, so with freeze_model nothing would train.")
        if not self.kl_names and (changed := config.changed_objective()):
            raise InputError(f"This model has no latents, so it has no {changed[0]}.")
        given = None if self.objective is None else self._own_objective()
        with pyro.get_param_store().scope(), evaluating(model, guide, 0):
            if guide is not None and not config.skip_check:
                needs_rsample = given is None or isinstance(given, Bound | TraceMeanField_ELBO)
                allowed: Any = () if needs_rsample else ["rsample"]
                report = checked(model, guide, self._batch, self.examples, allowed)
                is_reversed = any(each.kind == "dependency" for each in report.warnings)
                if isinstance(given, TraceMeanField_ELBO) and is_reversed:
                    warnings.warn(
                        f"Trace_ELBO takes the place of {type(given).__name__}.", stacklevel=2
                    )
                    return Trace_ELBO(
                        given.num_particles, vectorize_particles=given.vectorize_particles
                    )
            else:  # these would make the loss wrong
                for fault in model_faults(model, self._batch):
                    raise GuideError([fault])
            if given is not None:
                return given
            particles = config.particles or (_IWAE_PARTICLES if config.objective == "iwae" else 1)
            at_once = particles > 1 and takes_particles(model, guide or no_guide, self._batch)
        return objective_for(model, config, self.kl_names, particles, at_once)

    @cached_property
    def _batch(self) -> Any:
        return collated(self.model, self.examples, device_of(self.model, self.guide))

    @cached_property
    def _controller(self) -> KLController | None:
        """One for all stages, so that each goes on from the one before."""
        target = getattr(self.config, "rate", None)
        return (
            None if target is None else KLController(kl_targets(self.model, self.kl_names, target))
        )

    def _own_objective(self) -> Any:
        given = self.objective
        if not isinstance(given, pyro.infer.ELBO) or not hasattr(given, "differentiable_loss"):
            raise InputError(
                'An objective is a name, such as "elbo" or "iwae", or an instance of a Pyro ELBO '
                f"that has differentiable_loss, such as Trace_ELBO(). {given!r} is not."
            )
        if type(given).__name__.startswith("Jit"):
            raise InputError("A Jit objective takes tensors alone, not a batch. Leave out Jit.")
        if changed := self.config.changed_objective():
            raise InputError(f"An objective of your own takes the place of {changed[0]}.")
        with evaluating(self.model, self.guide, 0):
            summed = latents_of(run_sites(self.model, self._batch)).keys() - self.kl_names.keys()
        if summed and not isinstance(given, Bound | TraceEnum_ELBO):
            raise InputError(
                f'{type(given).__name__} does not sum out the enumerated site "{min(summed)}". Use '
                "the default objective, or TraceEnum_ELBO()."
            )
        return given

    def _param_groups(self) -> dict[nn.Parameter, ParamGroup]:
        networks, usual = joined(self.model, self.guide), self.config.learning_rate
        new = getattr(self.config, "new_learning_rate", None) or usual
        pretrained = (
            each
            for each in networks.modules()
            if hasattr(each, "from_pretrained") and hasattr(each, "config")
        )
        return dict.fromkeys(networks.parameters(), ParamGroup(new, 0.0)) | {
            weight: ParamGroup(usual) for each in pretrained for weight in each.parameters()
        }


def default_plan(job: TrainingJob) -> TrainingPlan:
    return job.plan([job.stage("guide" if job.config.freeze_model else "svi")])


def objective_for(
    model: Model, config: SVIConfig, kl_names: Mapping[str, str], particles: int, at_once: bool
) -> Bound:
    """The objective that the settings describe. `at_once` draws its particles in one plate."""
    drawing: Any = {
        "num_particles": particles,
        "vectorize_particles": at_once,
        "max_plate_nesting": 1,
    }
    if config.objective == "iwae":
        return IWAE(**drawing)
    if isinstance(model, MakesObjective) and (own := model.make_objective(config, **drawing)):
        return own
    return ELBO(1.0, free_bits_by_site(config, kl_names), **drawing)


def free_bits_by_site(config: SVIConfig, kl_names: Mapping[str, str]) -> dict[str, float]:
    """The setting free_bits_global is for the site whose KL is reported as kl_global, and so on."""
    return {site: getattr(config, f"free_bits_{name[3:]}", 0.0) for site, name in kl_names.items()}


def sampled_latents(model: Model, guide: Any, batch: Any) -> list[str]:
    """The model's latent sites that are not summed out. The pair must be whole."""
    if isinstance(guide, AutoGuide):
        raise InputError(
            "An autoguide knows one batch alone. Train it on that batch with Pyro's SVI, and "
            "score it with ppl.estimate."
        )
    with pyro.get_param_store().scope(), evaluating(model, guide, 0), torch.no_grad():
        latents = latents_of(run_sites(model, batch))
        summed = {name for name, site in latents.items() if asks_for_enumeration(site)}
        if summed and guide is not None:
            summed -= run_sites(guide, batch).keys()
    names = [name for name in latents if name not in summed]
    if names and guide is None:
        raise InputError(
            f'This needs the model\'s guide, for its latent "{names[0]}". To the command, pass '
            "--guide FILE.py:Class. A stored run keeps no code, so give a custom guide to load too."
        )
    if guide is not None and not names:
        raise InputError("This model has no latents for a guide to sample, so its guide is None.")
    return names


def _random_groups(documents: Any, size: int, seed: int) -> list[Any]:
    groups = shuffled_groups(np.zeros(len(documents)), size, seed)
    groups.sort(key=lambda group: len(group) == 1 and size > 1)
    if size > 1 and len(groups) > 1 and len(groups[-1]) == 1:  # BatchNorm cannot train on one
        groups[-2:] = [np.concatenate(groups[-2:])]
    return [documents.take(group) for group in groups]
