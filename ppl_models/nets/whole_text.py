"""Encoders for models with no sentence latents: a batch -> [documents, width]."""

from torch import Tensor, nn

from ppl_models.data.batch import Batch, pad
from ppl_models.nets.decoding import select
from ppl_models.nets.encoder import Encoder
from ppl_models.nets.word_encoders import PretrainedWords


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


class LastState(nn.Module):
    """ARAE's: that of an LSTM, after the text's tokens."""

    def __init__(self, vocabulary: int, width: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(vocabulary, width)
        self.lstm = nn.LSTM(width, width, batch_first=True)

    def forward(self, batch: Batch) -> Tensor:
        tokens, mask = pad([each.tokens for each in batch.encodings], batch.device)
        # Padding comes later, so it changes no state that is taken. Packing is slow on a CPU.
        states, _ = self.lstm(self.embedding(tokens))
        return select(states, mask.sum(1, keepdim=True) - 1)[:, 0]
