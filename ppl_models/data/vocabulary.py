"""A tokenizer of lower-case words, for a model that is trained from nothing."""

from collections import Counter
from collections.abc import Iterable
from typing import Any

from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast

from ppl_models.data.document import normalise

_SPECIAL = {
    "pad_token": "[PAD]",
    "eos_token": "[END]",
    "unk_token": "[UNK]",
    "mask_token": "[MASK]",
}
MOST_WORDS = 30_000


def commonest_words(texts: Iterable[str]) -> list[str]:
    """In alphabetical order, so that the list, given as texts, gives itself again."""
    rules = _rules([])
    counts = Counter(
        word
        for text in texts
        for word, _ in rules.pre_tokenizer.pre_tokenize_str(rules.normalizer.normalize_str(text))
        if normalise(word) == word
    )
    return sorted(word for word, _ in counts.most_common(MOST_WORDS))


def word_tokenizer(words: list[str]) -> Any:
    return PreTrainedTokenizerFast(tokenizer_object=_rules(words), **_SPECIAL)


def _rules(words: list[str]) -> Any:
    numbers = {word: number for number, word in enumerate([*_SPECIAL.values(), *words])}
    rules: Any = Tokenizer(models.WordLevel(numbers, "[UNK]"))
    rules.normalizer = normalizers.Lowercase()
    word = Regex(r"\w+(?:['\u2019]\w+)*|[^\w\s]")
    rules.pre_tokenizer = pre_tokenizers.Split(word, "removed", invert=True)
    rules.post_processor = processors.TemplateProcessing(
        "$A [END]", special_tokens=[("[END]", numbers["[END]"])]
    )
    return rules
