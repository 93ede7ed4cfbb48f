"""What scoring and generation ask of any decoder."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import Tensor, nn

from ppl_models.text.batch import UNCOUNTED, Counts
from ppl_models.text.tokenizer import Tokenizer


class Given(NamedTuple):
    """What comes before each row's tokens, and the counts of all rows together."""

    prompt: Tensor  # [rows, prompt positions]
    prompt_mask: Tensor
    counts: Counts = UNCOUNTED
    evenly_weighted: bool = True  # see `target_log_probs`
    copies: int = 1  # the rows are the same texts this many times over, each under other plans

    def once(self) -> "Given":
        """For the first copy alone."""
        size = len(self.prompt) // self.copies
        return Given(self.prompt[:size], self.prompt_mask[:size])


class TokenDecoder(nn.Module, ABC):
    """p(tokens | plans, prompt). The marker's id is the one after the vocabulary's last."""

    def __init__(self, tokenizer: Tokenizer, vocabulary: int, has_markers: bool) -> None:
        super().__init__()
        self.tokenizer, self.vocabulary, self.has_markers = tokenizer, vocabulary, has_markers
        self.marker = vocabulary

    @property
    def is_as_built(self) -> bool:
        """False if its own weights show that they have been started from data, or trained."""
        return True

    def follow_stored(self, options: Mapping[str, Any]) -> dict[str, Any]:
        """Take over those options of a stored run that its weights do not show. Returns them."""
        return {}

    @property
    def has_topic_head(self) -> bool:
        """Whether a plan has a term of its own in the logits, which grows with its size."""
        return False

    @abstractmethod
    def token_log_probs(self, tokens: Tensor, plans: Tensor | None, given: Given) -> Tensor:
        """log p of each token given those before it; 0 after the first end-of-text.

        tokens, result: [rows, positions]; plans: [rows, sentences, plan_dim].
        """

    @abstractmethod
    def next_log_probs(
        self, new: Tensor, plan: Tensor | None, cache: Any, said: Tensor | None = None
    ) -> tuple[Tensor, Any]:
        """One step of generation: [rows, choices] log-probabilities, and the cache.

        new: [rows, positions], the prompt at first and then one token; plan: [rows, plan_dim];
        cache: None at first. Its `reorder_cache(rows)` keeps those rows.
        said: each row's tokens so far, if a plan is to push less for those that it has got.
        """


def count_before(flags: Tensor) -> Tensor:
    return flags.cumsum(-1) - flags.long()


def select(vectors: Tensor, index: Tensor) -> Tensor:
    """vectors[row, index[row, position]]. An index past the end is padding, and takes the last."""
    index = index.clamp(max=vectors.shape[1] - 1)
    return vectors.gather(1, index[..., None].expand(-1, -1, vectors.shape[-1]))
