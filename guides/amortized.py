"""A guide that is built from the model's structure: a head on the encoder for each latent."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import pyro
import torch
from pyro.poutine.messenger import Messenger
from pyro.poutine.util import site_is_subsample
from torch import Tensor, nn

from ppl_models.distributions.chain import MarkovChain
from ppl_models.distributions.imitation import imitation, to_support
from ppl_models.errors import InputError
from ppl_models.infer.families import family_among, stem_and_number
from ppl_models.infer.layouts import Layout, layouts_of
from ppl_models.infer.mode import device_of
from ppl_models.infer.traces import Site, asks_for_enumeration
from ppl_models.protocol import optional_method
from ppl_models.text.batch import MissingField
from ppl_models.text.encoders.hierarchical import Features
from ppl_models.text.pretrained import Source

from .base import EncoderGuide


class Amortized(EncoderGuide):
    """For each latent, a head on the encoder at that latent's level and on its support.

    A continuous latent gets a diagonal Normal that is mapped onto its support, as in Pyro's
    `AutoNormal`. A one-hot latent gets a straight-through gradient, and an enumerated one is left
    to the model. A head also reads the document's continuous latents that come before its own.

    Args:
        model, encoder_width, encoder_layers: As for `EncoderGuide`.
        encoder: As for `EncoderGuide`, but its default is "evidence" in place of "bag".
        sites: What it has read off the model, as a run stores it. Leave it out.

    Examples:
        >>> ppl.check_guide(model, ppl.guides.Amortized(model), batch).closed_form
        {'z_t': True, 'z': True}
    """

    prefers_evidence = True

    def __init__(
        self,
        model: Any,
        *,
        encoder: Source | None = None,
        encoder_width: int | None = None,
        encoder_layers: int | None = None,
        sites: Mapping[str, Mapping[str, Any]] | None = None,
    ) -> None:
        super().__init__(
            model, encoder=encoder, encoder_width=encoder_width, encoder_layers=encoder_layers
        )
        self.layouts: dict[str, Layout] = {}
        self.heads = nn.ModuleList()
        if sites is not None:
            self.build({name: Layout.parse(each) for name, each in sites.items()})
        elif example_batch := optional_method(model, "example_batch"):
            with suppress(MissingField):  # then the first batch shows the sizes
                self.make_weights(example_batch())

    def make_weights(self, batch: Any) -> None:
        if not self.layouts:
            with pyro.poutine.block():
                self.build(layouts_of(self.model, batch))

    def build(self, layouts: dict[str, Layout]) -> None:
        earlier = 0
        with torch.inference_mode(False):
            for layout in layouts.values():
                self.heads.append(self.head(layout.size, extra=earlier))
                earlier += layout.size * layout.informs_later_sites
            self.to(device_of(self.model))
        self.layouts = layouts
        self.options["sites"] = {name: each.model_dump() for name, each in layouts.items()}

    def forward(self, batch: Any) -> None:
        """prod_k q(latent k | the document's earlier latents, x)"""
        self.make_weights(batch)
        with Mirror(self, self.features(batch), {}):
            self.model(batch)

    def features(self, batch: Any) -> Features:
        found = self.encoder(batch)
        return found if isinstance(found, Features) else Features(found.unsqueeze(-2), found)


class Heads(Messenger):
    """Around the model, it finds the guide's `loc` and `scale` for each latent in its turn.

    Args:
        shifts: By site, what is added to `loc`.
    """

    def __init__(self, guide: Amortized, features: Features, shifts: Mapping[str, Tensor]) -> None:
        super().__init__()
        self.guide, self.features, self.shifts = guide, features, shifts
        self.earlier: list[Tensor] = []  # each [..., documents, size]
        self.first_numbers: dict[str, int] = {}

    def layout_of(self, site: Site) -> Layout | None:
        """It is None for any site but a latent that the guide draws."""
        if site["is_observed"] or site_is_subsample(site) or asks_for_enumeration(site):
            return None
        layouts = self.guide.layouts
        if (layout := layouts.get(family_among(layouts, site["name"]))) is None:
            raise InputError(
                f'The guide has no head for "{site["name"]}", which the model did not sample when '
                "the guide was built."
            )
        return layout

    def parameters_of(self, site: Site, layout: Layout) -> tuple[Tensor, Tensor]:
        """In the shape of the site's value before that is mapped onto its support."""
        family = family_among(self.guide.layouts, site["name"])
        head = self.guide.heads[[*self.guide.layouts].index(family)]
        sentences, inputs = self.features
        if layout.documents is None:  # a latent of the corpus must not depend on the batch
            inputs, earlier = (
                inputs.new_zeros(inputs.shape[-1]),
                [each.new_zeros(each.shape[-1]) for each in self.earlier],
            )
        elif layout.sentences is not None:
            inputs, earlier = sentences, [each.unsqueeze(-2) for each in self.earlier]
        else:
            earlier = self.earlier
            if layout.is_numbered:
                number = stem_and_number(site["name"])[1]
                step = number - self.first_numbers.setdefault(family, number)
                inputs = sentences[..., step % sentences.shape[-2], :]
        loc, scale = map(layout.arranged, head(MarkovChain.join(inputs, *earlier)))
        return loc + self.shifts.get(site["name"], 0.0), scale


class Mirror(Heads):
    """It makes a guide of the model: a latent gets its head's distribution, and the rest hides."""

    def _pyro_param(self, site: Site) -> None:
        site["stop"] = True

    def _pyro_sample(self, site: Site) -> None:
        if (layout := self.layout_of(site)) is None:
            site["stop"] = not site_is_subsample(site)
            return
        self.transform = to_support(site["fn"])
        site["fn"] = imitation(site["fn"], self.transform, *self.parameters_of(site, layout))

    def _pyro_post_sample(self, site: Site) -> None:
        layout = self.guide.layouts.get(site["name"])
        if layout is not None and layout.informs_later_sites and self.transform is not None:
            self.earlier.append(layout.flattened(self.transform.inv(site["value"])))
