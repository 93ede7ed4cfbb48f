"""What guides that read a text through the model's encoder have in common."""

from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from ppl_models.errors import InputError
from ppl_models.infer.mode import SelfRegistering, follow
from ppl_models.run.config import settings_of
from ppl_models.settings import without_none
from ppl_models.text.encoders.choice import BAGS
from ppl_models.text.layers import GaussianHead
from ppl_models.text.pretrained import Source


class EncoderGuide(SelfRegistering):
    """A base class for guides. A subclass makes its heads in `__init__`, and samples in `forward`.

    Args:
        model: It is held unregistered, so its weights are not the guide's.
        encoder: "bag", "evidence", "scratch", "flat", "cnn", or a pretrained encoder's hub name or
            folder. If it is None, the model chooses.
        encoder_width: That of the features.
        encoder_layers: At each of the encoder's levels.

    Attributes:
        encoder: Maps a batch to the features of each sentence and of each document, which are
            `encoder.width` wide. For Optimus and HVAE, to those of each document alone.
        options: They are saved with a run, and passed again on loading. Add a subclass's own.
        look_ahead: A subclass sets it if a sentence's features are to know the whole document.
        needs: An attribute that a model must have to take this guide.
        prefers_evidence: A subclass sets it to have "evidence" in place of the default "bag".

    Examples:
        >>> ppl.guides.EncoderGuide(model, encoder_width=8).head(3)(torch.zeros(8))[0].shape
        torch.Size([3])
    """

    model: Any
    look_ahead: ClassVar[bool] = False
    needs: ClassVar[str] = "make_encoder"
    prefers_evidence: ClassVar[bool] = False

    def __init__(
        self,
        model: Any,
        *,
        encoder: Source | None = None,
        encoder_width: int | None = None,
        encoder_layers: int | None = None,
    ) -> None:
        options = without_none(
            {"encoder": encoder, "encoder_width": encoder_width, "encoder_layers": encoder_layers}
        )
        super().__init__()
        if not hasattr(model, self.needs):
            usual = settings_of(model).default_guide
            hint = f" This one's usual guide is {usual}." if usual else ""
            raise InputError(
                f"{type(self).__name__} is not a guide for {type(model).__name__}. It needs a "
                f"model that has {self.needs}.{hint}"
            )
        vars(self)["model"] = model
        self.options: dict[str, Any] = {}
        self.encoder: Any = _NoEncoder()
        if hasattr(model, "make_encoder"):
            if self.prefers_evidence and model.encoder_options().encoder == "bag":
                options = {"encoder": "evidence"} | options
            self.options = model.encoder_options(**options).model_dump()
            self.encoder = model.make_encoder(look_ahead=self.look_ahead, **self.options)
        elif options:
            raise InputError(
                f"{type(model).__name__} makes no encoder, so it takes no {min(options)}."
            )
        self.register_forward_pre_hook(_follow_the_model, prepend=True)

    def head(self, dim: int, extra: int = 0) -> GaussianHead:
        """A new head of the kind that suits the encoder.

        Args:
            dim: The dimensions of the latent that it gives a mean and a scale for.
            extra: How many inputs it takes after the encoder's features.
        """
        shortcut = self.options.get("encoder") in BAGS
        return GaussianHead(self.encoder.width + extra, dim, shortcut=shortcut)


class _NoEncoder(nn.Module):
    """One feature, which is the same for all documents."""

    width = 1
    one: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("one", torch.ones(1, 1), persistent=False)

    def forward(self, batch: object) -> Tensor:
        return self.one


def _follow_the_model(guide: EncoderGuide, _: object) -> None:
    follow(guide.model, guide)
