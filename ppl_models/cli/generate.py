"""`ppl-models generate`"""

from typing import Any

from torch import Tensor

from ppl_models.cli.opening import fields_of, open_run, output_of, read_for
from ppl_models.cli.printing import numbered
from ppl_models.data.corpus import Corpus
from ppl_models.data.table_writing import json_lines
from ppl_models.errors import InputError, counted
from ppl_models.run.config import GenerationConfig
from ppl_models.run.protocol import kept_by
from ppl_models.run.run import Run
from ppl_models.train.config import TrainConfig

_DIRECTION = ("groups", "by", "from", "to")
_NEEDS = {"limit": "like", "keep": "like", "strength": "groups", "overwrite": "out"}


def run(given: dict[str, Any]) -> dict[str, Any]:
    sampling, seed = GenerationConfig.pick(given).model_dump(), TrainConfig.pick(given).seed
    for flag, needed in _NEEDS.items():
        if flag in given and needed not in given:
            raise InputError(f"--{flag} goes with --{needed}.")
    if 0 < sum(flag in given for flag in _DIRECTION) < len(_DIRECTION):
        raise InputError("A direction takes all of --groups, --by, --from and --to.")
    out = output_of(given) if "out" in given else None
    if out is not None and out.path.suffix.lower() != ".jsonl":
        raise InputError(f"{out.path} must end in .jsonl.")
    loaded = open_run(given, needs_guide=bool(given.keys() & {"like", "opening", "groups"}))
    like = read_for([loaded], given["like"], given) if "like" in given else None
    texts = loaded.generate(
        given.get("n", 3 if like is None else None),
        title=given.get("title"),
        fields=fields_of(given),
        like=like,
        keep=given.get("keep", "all"),
        opening=given.get("opening"),
        shift=_shift(loaded, given) if "groups" in given else None,
        seed=seed,
        **sampling,
    )
    rows = {} if like is None else {"rows": [document.row for document in like]}
    if out is not None:
        extras = [{}] * len(texts) if like is None else [{"like_row": d.row} for d in like]
        out.write_text(json_lines({"text": t} | e for t, e in zip(texts, extras, strict=True)))
    return {"texts": texts, **rows, "seed": seed, "out": out and str(out.path)}


def _shift(loaded: Run, given: dict[str, Any]) -> Tensor:
    reading = {name: value for name, value in given.items() if name != "limit"}
    corpus = kept_by(loaded.model, read_for([loaded], given["groups"], reading))
    start, end = (_group(corpus, given["by"], given[side]) for side in ("from", "to"))
    return given.get("strength", 1.0) * loaded.direction(start, end)


def _group(corpus: Corpus, field: str, value: str) -> Corpus:
    values = [str(each.fields[field]) if field in each.fields else None for each in corpus]
    if not (present := sorted({each for each in values if each is not None})):
        names = ", ".join(corpus[0].fields) or "none"
        raise InputError(f'The documents have no field "{field}". Their other fields: {names}.')
    if value not in present:
        some = ", ".join(present[:20]) + ", ..." * (len(present) > 20)
        raise InputError(f'No document has {field} = "{value}". Its values: {some}.')
    return Corpus(each for each, own in zip(corpus, values, strict=True) if own == value)


def show(result: dict[str, Any]) -> str:
    if result["out"]:
        return f"Wrote {counted(len(result['texts']), 'text')} to {result['out']}."
    labels = [f"like row {row}" for row in result["rows"]] if "rows" in result else None
    return numbered(result["texts"], labels)
