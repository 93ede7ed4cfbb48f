"""What a checkpoint's configuration and tokenizer say, in the many ways that they say it."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from transformers import AutoConfig, PreTrainedConfig

from ppl_models.errors import InputError

_LONGEST_LIST = 2**18  # above most vocabularies, and still quick to make
_UNSTATED_CONTEXT = 2048  # for architectures that have no limit of their own
_CONTEXT_NAMES = ("max_position_embeddings", "max_seq_len", "max_target_positions")
# By the value's type, since an integer may also be a seed or a count of layers.
_DROPOUT: dict[type, str] = {float: "dropout|pdrop", int: "(dropout|pdrop)(_rate|_prob|_p)?$"}
_TURN_MARKER = re.compile(
    r"im_start|im_end|of_?turn|\bturn\b|eot_id|eom_id|^<\|(end|eot|return|user)\|>$", re.I
)
_STARTS = ("<|begin_of_text|>", "<|startoftext|>", "<bos>", "<BOS_TOKEN>", "[BOS]", "<s>")
_ENDS = ("<|endoftext|>", "<|end_of_text|>", "<eos>", "<EOS_TOKEN>", "[EOS]", "</s>")


def context_length(config: Any) -> int:
    """The most positions over which the network is one causal model."""
    config = config.get_text_config()
    stated = (getattr(config, name, None) for name in _CONTEXT_NAMES)
    limit = next((each for each in stated if each and each > 0), _UNSTATED_CONTEXT)
    # Past its original length, LongRoPE rotates the earlier positions differently too. A token's
    # probability would then depend on how long its text, or its batch, turns out to be.
    rope = getattr(config, "rope_parameters", None) or {}
    for each in (rope, *rope.values()):  # some have one for each kind of layer
        if isinstance(each, dict) and each.get("rope_type") == "longrope":
            limit = min(limit, each["original_max_position_embeddings"])
    return limit


def dropout_rates(config: Any) -> Iterator[tuple[Any, str]]:
    """Each rate's name, with the configuration or the part of it that holds the rate."""
    for name, value in list(vars(config).items()):
        if isinstance(value, PreTrainedConfig):
            yield from dropout_rates(value)
        elif (pattern := _DROPOUT.get(type(value))) and re.search(pattern, name):
            yield config, name


def use_document_boundaries(tokenizer: Any) -> None:
    """A chat model's tokenizer names a turn's markers. Name those that it was pretrained with."""
    special = {*tokenizer.all_special_tokens, *tokenizer.get_added_vocab()}
    end = next((token for token in _ENDS if token in special), None)
    if end and _TURN_MARKER.search(tokenizer.eos_token or ""):
        tokenizer.eos_token = end
    if end and _TURN_MARKER.search(tokenizer.bos_token or ""):
        tokenizer.bos_token = next((token for token in _STARTS if token in special), end)


def refuse_long_lists(folder: Path) -> None:
    """Refuse a number from which the configuration or the tokenizer would make a huge list.

    Some configurations list their layers or labels, and a tokenizer lists all ids up to its last.
    That is before any tensor is made, so the limit on tensors would come too late.
    """
    text = (folder / "config.json").read_text(encoding="utf-8")
    capped = json.loads(text, parse_int=lambda digits: min(int(digits), _LONGEST_LIST))
    if capped != json.loads(text) and _written_length(capped) > len(text) + _LONGEST_LIST:
        raise ValueError(f"Its config.json asks for over {_LONGEST_LIST:,} layers or other parts.")
    if (file := folder / "tokenizer.json").exists():
        ids = json.loads(file.read_text(encoding="utf-8"))["model"]["vocab"]  # or a list, in order
        if isinstance(ids, dict) and (last := max(ids.values())) > len(ids) + _LONGEST_LIST:
            raise ValueError(f"Its tokenizer.json has {len(ids):,} tokens, and the id {last:,}.")


def _written_length(settings: dict[str, Any]) -> int:
    """That of the configuration with these settings, or 0 if they do not go together."""
    try:
        return len(AutoConfig.for_model(**settings).to_json_string(use_diff=False))
    except Exception:  # each architecture has checks of its own
        return 0


def require_embeddings(source: str, tokenizer: Any, size: int, special: bool) -> None:
    """Refuse a tokenizer that can give an id past the embeddings.

    Args:
        special: Whether all special tokens count. A text never gives them.
    """
    used = {tokenizer.bos_token_id, tokenizer.eos_token_id, tokenizer.unk_token_id}
    unused = {at for at, token in tokenizer.added_tokens_decoder.items() if token.special} - used
    for token, at in tokenizer.get_vocab().items():
        if at >= size and (special or at not in unused):
            raise InputError(
                f"The tokenizer of {source} has {len(tokenizer):,} tokens, such as {token!r}, and "
                f"the model has embeddings for {size:,}. Use the model's own tokenizer, or call "
                "resize_token_embeddings and save the model again."
            )
