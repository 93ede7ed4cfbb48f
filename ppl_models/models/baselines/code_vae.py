"""What Optimus and hVAE share: one vector, the code, stands for a whole text."""

from collections.abc import Mapping
from typing import Any, ClassVar

from torch import Tensor, nn

from ppl_models.guides import DocumentGuide
from ppl_models.infer.mode import in_mode
from ppl_models.models.baselines.batches import some_batches
from ppl_models.run.config import ModelSettings
from ppl_models.run.job import TrainingJob
from ppl_models.seeding import seeded
from ppl_models.text.batch import Batch
from ppl_models.text.encoders.choice import BAGS, OWN_ENCODERS, build_encoder
from ppl_models.text.encoders.hierarchical import Encoder
from ppl_models.text.encoders.words import PretrainedWords
from ppl_models.text.model import TextModel
from ppl_models.train.loader import Loader

_START_TOKENS = 16_000


class CodeVAE(TextModel):
    """Where a Run's methods take or move z_t, for these models that is the code."""

    settings: ClassVar[ModelSettings]
    latent_dims: Mapping[str, int]  # each site's size, in the order of `forward`

    def encoder_options(self, **options: Any) -> Any:
        return self.settings.guide.parse(options)

    def make_encoder(self, *, look_ahead: bool = False, **options: Any) -> nn.Module:
        """A new encoder for a guide to own: batch -> [documents, its `width`]."""
        config = self.encoder_options(**options)
        if config.encoder not in OWN_ENCODERS:
            return PretrainedText(config.encoder).to(self.device)
        size = (config.encoder_width, config.encoder_layers)
        rows, shortlist = self.decoder.vocabulary, getattr(self.decoder, "shortlist", None)
        if shortlist is not None and config.encoder not in BAGS:  # a bag chooses its own rows
            rows = min(rows, shortlist.size)
        levels = build_encoder(config.encoder, rows, *size, look_ahead=False)
        for part in levels.modules():
            if shortlist is not None and isinstance(part, nn.Embedding):
                part.register_forward_pre_hook(shortlist.to_rows)
        return DocumentFeatures(levels).to(self.device)

    def start_guide(self, job: TrainingJob, loader: Loader) -> None:
        """Start a new model's guide from the data."""
        if isinstance(guide := job.guide, DocumentGuide):
            with seeded(job.config.seed, self.device), in_mode(guide, training=False):
                guide.start_from_batches(some_batches(loader, _START_TOKENS))


class DocumentFeatures(nn.Module):
    """Those of an encoder that has the sentences' too."""

    def __init__(self, levels: Encoder) -> None:
        super().__init__()
        self.levels, self.width = levels, levels.width

    def forward(self, batch: Batch) -> Tensor:
        return self.levels(batch).document


class PretrainedText(PretrainedWords):
    """Optimus's: it reads a document as one text."""

    def forward(self, batch: Batch) -> Tensor:
        return self.encode([document.text for document in batch.documents], batch.device)
