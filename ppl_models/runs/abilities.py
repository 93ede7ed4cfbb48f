"""What a model may be able to do, and the one place where that is checked."""

from collections.abc import Mapping, Sequence
from typing import Any, Protocol, runtime_checkable

import torch
from torch import Tensor

from ppl_models.errors import InputError
from ppl_models.infer.mode import in_mode
from ppl_models.infer.traces import Guide
from ppl_models.models.text_model import Title
from ppl_models.nets.options import Sampling
from ppl_models.nets.writing import Script
from ppl_models.seeding import seeded


@runtime_checkable
class Generates(Protocol):
    """generate text"""

    def generate(self, n: int, title: Title, sampling: Sampling, script: Script) -> list[str]: ...


@runtime_checkable
class HasLatents(Protocol):
    """relate texts to latents"""

    def decode(
        self,
        z_t: Tensor | None,
        z: Sequence[Tensor] | Tensor | None,
        title: Title,
        sampling: Sampling,
        script: Script,
    ) -> list[str]: ...


@runtime_checkable
class HasChain(Protocol):
    """relate texts to latents for each sentence"""

    local_dim: int


@runtime_checkable
class ModelsVectors(Protocol):
    """sample or reconstruct vectors"""

    def p_x(self, z: Tensor) -> Any: ...


@runtime_checkable
class Imputes(Protocol):
    """fill masks"""

    def with_layer(self, layer: int | str, **options: Any) -> Any: ...


def require_guide(guide: Guide | None) -> Guide:
    if guide is None:
        raise InputError(
            "A posterior needs the guide: pass --guide FILE.py:Class, or load(path, guide=Class)."
        )
    return guide


def require(model: Any, ability: type) -> Any:
    if not isinstance(model, ability):
        raise InputError(f"A model of the kind {model.kind} cannot {ability.__doc__}.")
    return model


def require_sentences(model: Any) -> Any:
    """A model of text, with a latent for each sentence."""
    return require(require(model, HasChain), HasLatents)


@torch.no_grad()
def decode(
    model: Any,
    z_t: Tensor | None,
    z: Any,
    title: Title,
    seed: int | None,
    sampling: Mapping[str, Any],
) -> list[str]:
    with in_mode(model, training=False), seeded(seed, model.device):
        return require(model, HasLatents).decode(z_t, z, title, Sampling.parse(sampling))
