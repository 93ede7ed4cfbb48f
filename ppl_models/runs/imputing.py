"""`Run.impute`"""

from dataclasses import dataclass
from typing import Any

from ppl_models.data.corpus import Texts, as_corpus
from ppl_models.data.document import Document
from ppl_models.data.lengths import report_skipped
from ppl_models.data.masking import choose_words
from ppl_models.errors import InputError
from ppl_models.infer.mode import in_mode
from ppl_models.recipes.options import Imputing
from ppl_models.regularize.filling import MASK, Template, fill, rewrite
from ppl_models.regularize.imputer import Imputer
from ppl_models.runs.abilities import Imputes, require
from ppl_models.seeding import derive_seed, seeded
from ppl_models.train.logs import progress_bar

_AT_ONCE = 32


@dataclass(frozen=True)
class Imputation:
    """row: the place of the document in its source; template: the document with its masks.

    alternatives: for each mask, the `top` words and their probabilities, given the words that were
        chosen to its left.
    """

    row: int
    template: str
    text: str
    alternatives: list[list[tuple[str, float]]]


def impute(model: Any, texts: Texts, options: Imputing) -> list[Imputation]:
    require(model, Imputes)
    report_skipped(corpus := as_corpus(texts))
    pairs = [
        (document.row, _template(model, document, options, sample))
        for document in corpus
        for sample in range(options.samples or 1)
    ]
    if not (options.masking or options.rewrite or any(each.places for _, each in pairs)):
        raise InputError(f"No text has a {MASK}. Write some, or choose a masking, such as b1.")
    temperature = None if options.samples is None else options.temperature
    order = sorted(range(len(pairs)), key=lambda index: len(pairs[index][1].tokens))
    written: dict[int, str] = {}
    with (
        in_mode(model, training=False),
        model.giving(options.output),
        seeded(options.seed, model.device),
        progress_bar(
            total=len(pairs), desc="filling", unit="text", disable=not options.progress
        ) as bar,
    ):
        for at in range(0, len(order), _AT_ONCE):
            indices = order[at : at + _AT_ONCE]
            templates = [pairs[index][1] for index in indices]
            if options.rewrite:
                rows = [each.tokens for each in templates]
                inputs, mask = model.tokenizer.framed(rows, model.device)
                rows = rewrite(model, inputs, mask, temperature)
                new = [model.tokenizer.decode(row) for row in rows]
            else:
                fill(model, templates, temperature, options.top)
                new = [each.joined(each.words) for each in templates]
            written.update(zip(indices, new, strict=True))
            bar.update(len(indices))
    return [
        Imputation(row, each.joined([MASK] * len(each.places)), written[index], each.alternatives)
        for index, (row, each) in enumerate(pairs)
    ]


def _template(model: Imputer, document: Document, options: Imputing, sample: int) -> Template:
    if not model.tokenizer.is_huge(document.text):
        seed = derive_seed(options.seed, sample) if sample else options.seed
        hidden = choose_words(document.text, options.masking, seed) if options.masking else []
        template = Template.of(document.text, hidden, model.tokenizer)
        if len(template.tokens) <= model.tokenizer.room:
            return template
    raise InputError(
        f"The text in row {document.row} has more than the model's {model.tokenizer.room:,} "
        "tokens. Split it, or leave it out."
    )
