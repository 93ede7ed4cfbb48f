"""`ppl-models generate`"""

from typing import Any

from torch import Tensor

from ppl_models.cli.opening import fields_of, open_run, output_of, read_for
from ppl_models.cli.printing import numbered, printable
from ppl_models.data.corpus import Corpus
from ppl_models.data.table_writing import json_lines
from ppl_models.errors import InputError, counted
from ppl_models.run.config import GenerationConfig, ReportConfig
from ppl_models.run.documents import kept_by
from ppl_models.run.run import Run
from ppl_models.train.config import TrainConfig

_DIRECTION = ("groups", "by", "to")
_STEERING = ("like", "opening", "groups")
_NEEDS = {"limit": "like", "keep": "like", "strength": "groups", "overwrite": "out"}
_NEEDS |= {"using": "topic", "topics_of": "topic", "topics": "topics_of"}


def run(given: dict[str, Any]) -> dict[str, Any]:
    sampling, seed = (
        GenerationConfig.pick(given).model_dump(exclude_unset=True),
        TrainConfig.pick(given).seed,
    )
    for flag, needed in _NEEDS.items():
        if flag in given and needed not in given:
            raise InputError(f"--{flag} goes with --{needed}.".replace("_", "-"))
    if "topic" in given and len(given.keys() & {"using", "topics_of"}) != 1:
        raise InputError("--topic goes with --topics-of, or else with --using.")
    if given.keys() & {*_DIRECTION, "from"} and not given.keys() >= {*_DIRECTION}:
        raise InputError("A direction takes all of --groups, --by and --to.")
    for flag in (flag for flag in _STEERING if flag in given and "topic" in given):
        raise InputError(f"--topic and --{flag} each choose the latents. Give one of them.")
    out = output_of(given) if "out" in given else None
    if out is not None and out.path.suffix.lower() != ".jsonl":
        raise InputError(f"{out.path} must end in .jsonl.")
    loaded = open_run(given, needs_guide=bool(given.keys() & {*_STEERING, "topic"}))
    like = read_for([loaded], given["like"], given) if "like" in given else None
    sampling |= {"title": given.get("title"), "fields": fields_of(given), "seed": seed}
    if "topic" in given:
        from ppl_models.analysis import Topics, topics  # it imports scikit-learn and matplotlib

        if "using" in given:
            found = Topics.load(given["using"], loaded)
        else:
            corpus = read_for([loaded], given["topics_of"], given)
            found = topics(loaded, corpus, ReportConfig.pick(given).topics, seed=seed)
        texts = found.generate(given["topic"], given.get("n", 3), **sampling)
        print(f"Topic {given['topic']} of {found.k}: {printable(found.names[given['topic']])}")
    else:
        texts = loaded.generate(
            given.get("n", 3 if like is None else None),
            like=like,
            keep=given.get("keep", "all"),
            opening=given.get("opening"),
            shift=_shift(loaded, given) if "groups" in given else None,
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
    start = _group(corpus, given["by"], given["from"]) if "from" in given else corpus
    end = _group(corpus, given["by"], given["to"])
    return given.get("strength", 1.0) * loaded.direction(start, end)


def _group(corpus: Corpus, field: str, value: str) -> Corpus:
    values = [str(each.fields[field]) if field in each.fields else None for each in corpus]
    if not (present := sorted({each for each in values if each is not None})):
        names = ", ".join(corpus[0].fields) or "none"
        raise InputError(f'The documents have no field "{field}". Their other fields: {names}.')
    if value not in present:
        some = ", ".join(present[:20]) + (", ..." if len(present) > 20 else "")
        raise InputError(f'No document has {field} = "{value}". Its values: {some}.')
    return Corpus(each for each, own in zip(corpus, values, strict=True) if own == value)


def show(result: dict[str, Any]) -> str:
    if result["out"]:
        return f"Wrote {counted(len(result['texts']), 'text')} to {result['out']}."
    labels = [f"like row {row}" for row in result["rows"]] if "rows" in result else None
    return numbered(result["texts"], labels)
