"""How the commands that use a run open it, and read documents for it."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ppl_models.data.options import Lengths, MatrixReading, Reading
from ppl_models.data.prepared import part_names
from ppl_models.errors import InputError
from ppl_models.recipes.guide_lookup import find_guide
from ppl_models.runs.run import Run, load
from ppl_models.runs.store import StoredRun


def open_run(
    given: Mapping[str, Any], run: str = "run", guide: str = "guide", *, needs_guide: bool = True
) -> Run:
    """`run` and `guide` name the arguments that hold the folder and any custom guide."""
    about = StoredRun(given[run]).index["guide"]
    if needs_guide and about and about["custom"] and guide not in given:
        raise InputError(
            f"{given[run]} has the custom guide {about['name']}, whose code a run does not keep. "
            f"Pass --{guide.replace('_', '-')} FILE.py:{about['name']}."
        )
    guide_class = find_guide(given[guide]) if guide in given else None
    return load(given[run], guide=guide_class, device=given.get("device", "auto"))


def read_for(runs: Sequence[Run], path: str, given: Mapping[str, Any]) -> Any:
    """The documents that every run keeps. Columns default to those that the runs trained on."""
    corpus, _ = read_whole(runs, path, given)
    corpus = runs[0].model.fitting(corpus, Lengths.pick(given))
    for other in runs[1:]:
        corpus = other.model.fitting(corpus)
    return corpus.head(given.get("limit", len(corpus)))


def read_whole(
    runs: Sequence[Run], path: str, given: Mapping[str, Any]
) -> tuple[Any, dict[str, Any]]:
    """All the data, and the settings that it was read with."""
    defaults: dict[str, Any] = {"part": "test"} if part_names(Path(path)) else {}
    for each in reversed(runs):
        defaults |= trained_columns(each.settings)
    foreign = {*Reading.model_fields, *MatrixReading.model_fields} - {
        *runs[0].recipe.reading.model_fields
    }
    for name in sorted(foreign & given.keys()):
        raise InputError(f"{name} is not a setting for the data of {runs[0].model.kind}.")
    settings = {**defaults, **given}
    return runs[0].recipe.read(path, settings), settings


def trained_columns(settings: Mapping[str, Any]) -> dict[str, str]:
    trained = settings.get("reading", {})
    return {name: trained[name] for name in ("text_field", "title_field") if trained.get(name)}
