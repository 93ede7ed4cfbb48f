"""The latents that steering takes from a text: z_t and its chain, or a baseline's code."""

from collections.abc import Sequence
from typing import Any

import pyro
import torch
from torch import Tensor

from ppl_models.data.corpus import Texts
from ppl_models.data.document import Document
from ppl_models.infer.mode import evaluating
from ppl_models.infer.moments import site_moments
from ppl_models.infer.traces import Guide, run_sites
from ppl_models.models.arae import ARAE
from ppl_models.models.code_model import CodeModel
from ppl_models.recipes.options import Drawing
from ppl_models.runs.abilities import require_guide
from ppl_models.runs.posterior import FOR_MOMENTS, Latent, posterior, seeded_by

_MEANS = Drawing(draws=1, seed=0)


@torch.no_grad()
def mean_codes(model: Any, guide: Guide | None, texts: Texts) -> Tensor:
    """[documents, dim]: of z_t, or of a baseline's code."""
    if not isinstance(model, CodeModel):
        return posterior(model, guide, texts, _MEANS).z_t.mean
    means = []
    with evaluating(model, guide, None):
        for document in model.keep(texts):
            with seeded_by(document, _MEANS.seed, model.device):
                means.append(_code(model, guide, document).mean)
    return torch.cat(means).cpu()


def _code(model: Any, guide: Guide | None, document: Document) -> Latent:
    """Its mean and one draw, each [1, code_dim]."""
    batch = model.collate([document])
    if isinstance(model, ARAE):
        code = model.encode(batch)
        return Latent(code, torch.zeros_like(code), code)
    site = run_sites(require_guide(guide), batch, FOR_MOMENTS)[[*model.latent_dims][-1]]
    return Latent(*site_moments(site), site["value"][0])


def draw_latents(
    model: Any, guide: Guide | None, documents: Sequence[Document]
) -> tuple[Tensor, Any]:
    """One draw from each document's posterior. Each is alone, so a guide need not know padding."""
    if isinstance(model, CodeModel):
        return torch.cat([_code(model, guide, each).draws for each in documents]), None
    tracing = pyro.poutine.trace(require_guide(guide))
    draws = [tracing.get_trace(model.collate([document])).nodes for document in documents]
    z_t = torch.cat([nodes["z_t"]["value"] for nodes in draws])
    return z_t, [nodes["z"]["value"][0] for nodes in draws]
