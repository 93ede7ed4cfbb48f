"""What guides that read a text through the model's encoder have in common."""

from typing import Any, ClassVar

from torch import nn

from ppl_models.errors import InputError
from ppl_models.models.parameters import follow, register
from ppl_models.nets.gaussian import GaussianHead


class EncoderGuide(nn.Module):
    """A subclass makes its heads in `__init__`, and samples the latents in `forward(batch)`.

    encoder: batch -> the features of each sentence and of each document, `encoder.width` wide.
        For Optimus and HVAE, those of each document alone.
    model: is held unregistered, so its weights are not the guide's.
    options: are saved with a run, and passed again on loading. Add a subclass's own.
    look_ahead: a subclass sets it if a sentence's features are to know the rest of its document.
    needs: an attribute that a model must have to take this guide.

    The arguments are `encoder` (bag, scratch, flat, cnn, a hub name or a folder),
    `encoder_width` and `encoder_layers`.
    """

    model: Any
    look_ahead: ClassVar[bool] = False
    needs: ClassVar[str] = "make_encoder"

    def __init__(self, model: Any, **options: Any) -> None:
        super().__init__()
        if not hasattr(model, self.needs):
            raise InputError(
                f"{type(self).__name__} is not a guide for {type(model).__name__}. HTHVAE, HTVAE "
                "and LinearGaussian take MeanField, Optimus and HVAE take DocumentGuide "
                "(--guide document), and GMVAE takes GMVAEGuide."
            )
        vars(self)["model"] = model
        self.options: dict[str, Any] = model.encoder_options(**options).model_dump()
        self.encoder = model.make_encoder(look_ahead=self.look_ahead, **self.options)
        self.register_forward_pre_hook(_show_to_pyro)

    def head(self, dim: int, extra: int = 0) -> GaussianHead:
        """A new head of the kind that suits the encoder, for its features and `extra` more."""
        shortcut = self.options["encoder"] == "bag"
        return GaussianHead(self.encoder.width + extra, dim, shortcut=shortcut)


def _show_to_pyro(guide: EncoderGuide, _: object) -> None:
    follow(guide.model, guide)
    register(guide)
