"""What the paper's baselines share: one vector, the code, stands for a whole text."""

from collections.abc import Callable, Mapping
from functools import cache, partial
from typing import Any, ClassVar

from torch import Tensor, nn

from ppl_models.errors import InputError
from ppl_models.models.options import EncoderOptions
from ppl_models.models.text_model import TextModel, Title
from ppl_models.nets.encoder_choice import OWN_ENCODERS, build_encoder
from ppl_models.nets.options import Sampling
from ppl_models.nets.whole_text import DocumentFeatures, PretrainedText
from ppl_models.nets.writing import FREE, Script


class CodeModel(TextModel):
    """Where a Run's methods take or move z_t, for these models that is the code."""

    code_dim: int

    def draw_codes(self, n: int) -> Tensor:
        raise NotImplementedError

    def plans(self, code: Tensor, sentences: int) -> Tensor:
        """[..., code_dim] -> [..., sentences, plan_dim]. With no markers, a text has one plan."""
        return code.unsqueeze(-2)

    def generate(self, n: int, title: Title, sampling: Sampling, script: Script) -> list[str]:
        return self.decode(self.draw_z_t(n, title), None, title, sampling, script)

    def draw_z_t(self, n: int, title: Title) -> Tensor:
        return self.draw_codes(len(self.blank_batch(n, title)))

    def decode(
        self, z_t: Tensor | None, z: Any, title: Title, sampling: Sampling, script: Script = FREE
    ) -> list[str]:
        if z_t is None or z is not None:
            raise InputError(f"{self.kind} has no sentence latents. Give its codes as z_t, alone.")
        codes = self._latents("z_t", z_t, "texts", self.code_dim)

        def plans(rows: list[int]) -> Callable[[int], Tensor]:
            return cache(partial(self.plans, codes[rows]))  # it is asked at every token

        return self._write(self.blank_batch(len(codes), title), plans, sampling, script)


class CodeVAE(CodeModel):
    """latent_dims: each site's size, in the order in which they are drawn. The last is the code."""

    default_encoder: ClassVar[str]
    latent_dims: Mapping[str, int]

    def encoder_options(self, **options: Any) -> EncoderOptions:
        return EncoderOptions.parse({"encoder": self.default_encoder} | options)

    def make_encoder(self, *, look_ahead: bool = False, **options: Any) -> nn.Module:
        """A new encoder for a guide to own: batch -> [documents, its `width`]."""
        parsed = self.encoder_options(**options)
        if parsed.encoder not in OWN_ENCODERS:
            return PretrainedText(parsed.encoder).to(self.device)
        size = (parsed.encoder_width, parsed.encoder_layers)
        levels = build_encoder(parsed.encoder, self.decoder.vocabulary, *size, look_ahead=False)
        return DocumentFeatures(levels).to(self.device)
