"""A guide that improves an encoder's guess by a few steps along the model's own gradient."""

from collections.abc import Mapping
from typing import Any

import pyro
import torch
from torch import Tensor, nn

from ppl_models.distributions.imitation import free_shape, padding_mask, to_support
from ppl_models.errors import InputError
from ppl_models.infer.families import family_among
from ppl_models.infer.layouts import Layout
from ppl_models.infer.masks import extended, has_mask, mask_of
from ppl_models.infer.precision import sampling_gradients
from ppl_models.infer.terms import as_scored, log_probs, score, scored_as_the_likelihood
from ppl_models.infer.traces import Site, documents_plate, enumerating, latents_of, run_sites
from ppl_models.text.decoders.predictions import HeldPredictions
from ppl_models.text.encoders.hierarchical import Features
from ppl_models.text.layers import FewWeights
from ppl_models.text.likelihood import Tokens
from ppl_models.text.model import TextModel
from ppl_models.text.pretrained import Source

from .amortized import Amortized, Heads, Mirror

_FIRST_STEP = 0.3
_FURTHEST = 1.5  # times the way to the best point on a step's line. At 2, it would gain nothing


class Iterative(Amortized):
    """`Amortized`, after steps of: mean += step * variance * gradient of log p(x, latents).

    An encoder cannot know which words the decoder would have predicted anyway, and the gradient
    does. The variance is the guide's own, so this is a natural gradient, and each step's size is
    learned. The result depends on the document alone, so the guide's density is exact.

    If the plan enters only the logits, it shares the model's one pass of the decoder. `embed` and
    the topics take the encoder's guess, with no pass. For a model that makes no encoder, the guess
    is one learned Gaussian, and the steps do the rest.

    Args:
        model: Any whose latents are continuous or enumerated.
        steps: How many it takes.
        encoder, encoder_width, encoder_layers, sites: As for `Amortized`.

    Examples:
        >>> ppl.check_guide(model, ppl.guides.Iterative(model), batch).closed_form
        {'z_t': True, 'z': True}
    """

    needs = "forward"

    def __init__(
        self,
        model: Any,
        *,
        steps: int = 2,
        encoder: Source | None = None,
        encoder_width: int | None = None,
        encoder_layers: int | None = None,
        sites: Mapping[str, Mapping[str, Any]] | None = None,
    ) -> None:
        if not isinstance(steps, int) or steps < 1:
            raise InputError(f"steps is a whole number of 1 or more, not {steps!r}.")
        self.step_count = steps
        super().__init__(
            model,
            encoder=encoder,
            encoder_width=encoder_width,
            encoder_layers=encoder_layers,
            sites=sites,
        )
        self.options["steps"] = steps

    def build(self, layouts: dict[str, Layout]) -> None:
        if discrete := [name for name, layout in layouts.items() if layout.is_discrete]:
            raise InputError(
                f'Iterative follows a gradient, and "{discrete[0]}" is discrete. Use Amortized, or '
                "have the model enumerate it."
            )
        with torch.inference_mode(False):
            self.sizes = _StepSizes(self.step_count, len(layouts))
        super().build(layouts)

    def forward(self, batch: Any) -> None:
        self.make_weights(batch)
        features = self.features(batch)
        # Token counts hold nothing that the encoder cannot learn, at a third of the cost.
        is_needless = isinstance(self.model, TextModel) and self.model.scores_by_counts
        shifts = {} if is_needless else self._shifts(batch, features)
        with Mirror(self, features, shifts):
            self.model(batch)

    def one_pass(self) -> nn.Module:
        """The encoder's guess alone, if the steps would run a decoder.

        Returns:
            A guide that shares this one's weights. It is quick, and further from the posterior.

        Examples:
            >>> quick = ppl.Run(model, ppl.guides.Iterative(model).one_pass())
        """
        return _Guess(self) if isinstance(self.model, TextModel) else self

    def _shifts(self, batch: Any, features: Features) -> dict[str, Tensor]:
        """By site, what the steps add to its mean. Only their sizes get a gradient from it."""
        centre = _Centre(self, Features(*(each.detach() for each in features)), batch)
        shifts: dict[str, Tensor] = {}
        for sizes in self.sizes():
            log_p, gradients = centre.with_gradient(shifts)
            size = dict(zip(self.layouts, sizes, strict=True))
            moves = {
                name: size[family_among(size, name)] * centre.variances[name] * gradient
                for name, gradient in gradients.items()
            }
            share = _share_to_take(centre, shifts, moves, log_p, gradients)
            shifts = {
                name: shifts.get(name, 0.0) + centre.spread(share, name) * move
                for name, move in moves.items()
            }
        return shifts


class _StepSizes(FewWeights):
    """Under 1. Training takes each gradient as a constant, which misleads it past that."""

    def __init__(self, steps: int, sites: int) -> None:
        super().__init__()
        self.logits = nn.Parameter(torch.full([steps, sites], _FIRST_STEP).logit() / self.speed)

    def forward(self) -> Tensor:
        return (self.speed * self.logits).sigmoid()


class _Guess(nn.Module):
    def __init__(self, guide: Iterative) -> None:
        super().__init__()
        self.guide, self.training = guide, guide.training

    def forward(self, batch: Any) -> None:
        Amortized.forward(self.guide, batch)


class _Centre(Heads):
    """The model's log-density where the guide has no noise, as a function of the shifts.

    A later latent follows an earlier one's shift through its head, as it follows that one's noise.
    """

    def __init__(self, guide: Iterative, features: Features, batch: Any) -> None:
        super().__init__(guide, features, {})
        self.batch, self.is_training = batch, torch.is_grad_enabled()
        self.held: HeldPredictions | None = None
        self.variances: dict[str, Tensor] = {}

    def log_p(self, shifts: Mapping[str, Tensor]) -> Tensor:
        """[documents], in the latents' free numbers. A label beside a text stays unseen."""
        self.shifts, self.earlier = shifts, []
        self.moved: dict[str, Tensor] = {}
        self.log_volumes: list[Tensor] = []
        with pyro.poutine.block(), pyro.validation_enabled(False), sampling_gradients(False):
            sites = run_sites(enumerating(self(self.guide.model)), self.batch)
            sites = as_scored(sites, documents_plate(sites))
            counted = {*latents_of(sites), *scored_as_the_likelihood(sites)}
            terms = log_probs(score({name: sites[name] for name in sites if name in counted}))
        return torch.stack([*terms.values(), *self.log_volumes]).sum(0)

    def with_gradient(self, shifts: Mapping[str, Tensor]) -> tuple[Tensor, dict[str, Tensor]]:
        with torch.enable_grad():
            log_p = self.log_p({name: each.detach() for name, each in shifts.items()})
            if not self.moved:  # all latents are the corpus's
                return log_p.detach(), {}
            gradients = torch.autograd.grad(log_p.sum(), [*self.moved.values()])
        finite = (each.nan_to_num(0, 0, 0) for each in gradients)
        return log_p.detach(), dict(zip(self.moved, finite, strict=True))

    def total(self, numbers: Tensor, name: str) -> Tensor:
        """[documents]: the sum of those in a site's shape."""
        by_document = numbers.movedim(self._documents_dim(name), 0)
        return by_document.reshape(len(by_document), -1).sum(1)

    def spread(self, by_document: Tensor, name: str) -> Tensor:
        """So that it broadcasts against a site."""
        return by_document.view(-1, *[1] * (-1 - self._documents_dim(name)))

    def _documents_dim(self, name: str) -> int:
        layouts = self.guide.layouts
        return layouts[family_among(layouts, name)].documents or 0

    def _pyro_sample(self, site: Site) -> None:
        name, prior = site["name"], site["fn"]
        if isinstance(prior, Tokens) and prior.takes_one_pass:
            with torch.set_grad_enabled(self.is_training):  # then the model can share this pass
                prior.decoder = self.held = self.held or prior.held()
        if (layout := self.layout_of(site)) is None:
            return
        transform: Any = to_support(prior)
        loc, scale = self.parameters_of(site, layout)
        free = loc.expand(free_shape(prior, transform))
        if layout.documents is not None:
            self.moved[name] = torch.zeros_like(free, requires_grad=torch.is_grad_enabled())
            free, self.variances[name] = free + self.moved[name], scale.detach().square()
        site["value"] = value = transform(free)
        volume = extended(transform.log_abs_det_jacobian(free, value), free.dim())
        if has_mask(site):
            volume = volume * extended(mask_of(site), free.dim())
        if (mask := padding_mask(prior)) is not None:
            site["value"], volume = value * mask[..., None], volume * mask[..., None]
        if layout.documents is not None:
            self.log_volumes.append(self.total(volume, name))
        if layout.informs_later_sites:
            self.earlier.append(layout.flattened(free))


@torch.no_grad()
def _share_to_take(
    centre: _Centre,
    shifts: Mapping[str, Tensor],
    moves: Mapping[str, Tensor],
    log_p: Tensor,
    gradients: Mapping[str, Tensor],
) -> Tensor:
    """[documents]: 1, unless the move overshoots, as an untrained guide's wide variance makes it.

    A parabola through the log-density at both ends, and its slope at the start, shows how far.
    """
    slope = sum(centre.total(gradients[name] * move, name) for name, move in moves.items())
    gain = (
        centre.log_p({name: shifts.get(name, 0.0) + move for name, move in moves.items()}) - log_p
    )
    best = slope / (2 * (slope - gain).clamp(min=1e-30))
    return (_FURTHEST * best).clamp(max=1).nan_to_num(0)
