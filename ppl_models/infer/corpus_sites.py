"""The sites outside the documents' plate, and whether they really belong to the whole corpus.

Each function compares a program's runs on two batches of different sizes.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import takewhile
from typing import Any

import torch

from ppl_models.errors import InputError
from ppl_models.infer.check.density import differ
from ppl_models.infer.check.faults import Fault
from ppl_models.infer.mode import modules_among
from ppl_models.infer.traces import (
    Guide,
    Program,
    Site,
    Sites,
    is_factor,
    is_in,
    latents_of,
    log_density,
    run_sites,
    values_of,
)


def outside(plate: Any, sites: Sites) -> Sites:
    return {name: site for name, site in sites.items() if not is_in(plate, site)}


@torch.no_grad()
def varying_with_the_batch(program: Program, plate: Any, one: Any, other: Any) -> Sites:
    """The sites outside the plate whose density does, given the same latents before them."""
    first, found = outside(plate, run_sites(program, one)), {}
    for name, site in first.items():
        earlier = {k: first[k] for k in takewhile(name.__ne__, first)}
        with suppress(KeyError, NotImplementedError):  # a flow may have no inverse to compare by
            second = run_sites(program, other, given=values_of(latents_of(earlier)))[name]
            second = second | {"value": site["value"]}
            if _are_unlike(name, site, second):
                found[name] = site
    return found


def _are_unlike(name: str, one: Site, other: Site) -> bool:
    if one["fn"].shape() != other["fn"].shape():
        return True
    first, second = (log_density({name: site}) for site in (one, other))
    if is_factor(one):  # a penalty may begin very small
        return not torch.allclose(first, second, rtol=1e-4, atol=0)
    return differ(first, second, [one])


def corpus_faults(guide: Guide, plate: Any, one: Any, other: Any) -> Iterator[Fault]:
    """A guide that fitted the corpus's latents to the documents would give too high a score."""
    for name in [*latents_of(varying_with_the_batch(guide, plate, one, other))][:1]:
        yield Fault(
            "documents",
            f'"{name}" is outside the documents\' plate, so it belongs to the whole corpus, and '
            "yet the guide's posterior of it depends on the batch. Give it parameters of its own, "
            "or sample it inside the plate.",
        )


@torch.no_grad()
def weighed_by_the_pair(model: Program, guide: Guide, plate: Any, one: Any, other: Any) -> set[str]:
    """The sites outside the plate of which a batch has its own share already.

    Such a site is a factor that is computed from the batch. Or its `poutine.scale`, beside that of
    the model's documents, follows the batch's size, as in a script that subsamples by hand.
    A constant scale may or may not stand for that share, and so is refused.
    """
    units, found = (
        [_scale_of_documents(run_sites(model, each), plate) for each in (one, other)],
        set(),
    )
    for program in (model, guide):
        with _moved(model, guide):
            varying = varying_with_the_batch(program, plate, one, other)
        found |= varying.keys() - latents_of(varying).keys()
        first, second = (outside(plate, run_sites(program, each)) for each in (one, other))
        for name in first.keys() & second.keys():
            scales = _scale(first[name]) / units[0], _scale(second[name]) / units[1]
            if not math.isclose(*scales, rel_tol=1e-3):
                found.add(name)
            elif program is model and name in latents_of(first) and scales[0] < 0.999:
                raise InputError(
                    f"A constant poutine.scale weighs the documents {1 / scales[0]:.3g} times as "
                    f'much as "{name}", which is a latent of the corpus. fit already gives each '
                    "batch its share of that latent, so the posterior would be too narrow. Take "
                    "the scale out. To weigh the KL less on purpose, pass beta."
                )
    return found


@contextmanager
def _moved(*programs: Program) -> Iterator[None]:
    """At the weights that training starts from, a penalty is often 0 whatever the batch."""
    weights = [each for each in modules_among(*programs).parameters() if each.requires_grad]
    before = [each.clone() for each in weights]
    try:
        for weight in weights:
            weight.add_(torch.randn_like(weight), alpha=0.01)
        yield
    finally:
        for weight, earlier in zip(weights, before, strict=True):
            weight.copy_(earlier)


def _scale_of_documents(sites: Sites, plate: Any) -> float:
    """That of the last site in their plate, without the plate's own."""
    site = [each for each in sites.values() if is_in(plate, each)][-1]
    (frame,) = (each for each in site["cond_indep_stack"] if each.name == plate.name)
    return _scale(site) * frame.size / frame.full_size


def _scale(site: Site) -> float:
    return float(torch.as_tensor(site["scale"]).max())
