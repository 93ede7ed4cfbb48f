"""Encoders for models with no sentence latents: a batch -> [documents, width]."""

from torch import Tensor, nn
from torch.nn.utils.rnn import pack_padded_sequence

from ppl_models.data.batch import Batch, pad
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
        rows = [each.tokens for each in batch.encodings]
        tokens, _ = pad(rows, batch.device)
        lengths = [max(len(row), 1) for row in rows]
        packed = pack_padded_sequence(
            self.embedding(tokens), lengths, batch_first=True, enforce_sorted=False
        )
        return self.lstm(packed)[1][0][0]
