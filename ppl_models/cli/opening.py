"""How the commands that use a run open it, and read documents for it."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

from ppl_models.data.files import OutputFile
from ppl_models.data.options import Lengths, MatrixReading, Reading
from ppl_models.data.prepared import part_names
from ppl_models.data.sources import MissingColumn
from ppl_models.errors import InputError
from ppl_models.recipes.guide_lookup import find_guide
from ppl_models.runs.run import Run, load
from ppl_models.runs.store import StoredRun
from ppl_models.train.snapshots import files_of_run

T = TypeVar("T")

# The arguments that name what a command reads.
_READ = ("data", "valid", "like", "groups", "condition", "config", "decoder", "encoder")
_GUIDES, _RUNS = ("guide", "against_guide"), ("run", "against", "lm")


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


def inputs_of(given: Mapping[str, Any]) -> list[Path]:
    """Every file and folder that a command's arguments may name for reading."""
    named = [given[name] for name in _READ if name in given]
    named += [given[name].rpartition(":")[0] for name in _GUIDES if name in given]
    runs = [file for name in _RUNS for file in files_of_run(given.get(name))]
    return [*(Path(each).expanduser() for each in named if each), *runs]


def output_of(given: Mapping[str, Any]) -> OutputFile:
    """The file that --out names."""
    return OutputFile(given["out"], given.get("overwrite", False), inputs_of(given))


def read_for(runs: Sequence[Run], path: str, given: Mapping[str, Any]) -> Any:
    """The documents as every run takes them. Columns default to those that the runs trained on."""
    corpus, _ = read_whole(runs, path, given)
    lengths = Lengths.pick(given)
    corpus = runs[0].model.fitting(corpus, lengths)
    for other in runs[1:]:
        corpus = other.model.fitting(corpus, Lengths.parse({"skip_long": lengths.skip_long}))
    return corpus.head(given.get("limit", len(corpus)))


def read_whole(
    runs: Sequence[Run], path: str, given: Mapping[str, Any]
) -> tuple[Any, dict[str, Any]]:
    """All the data, and the settings that it was read with."""
    defaults: dict[str, Any] = {"part": "test"} if part_names(Path(path)) else {}
    for each in reversed(runs):
        defaults |= trained_columns(each.settings, each.model.options, given)
    foreign = {*Reading.model_fields, *MatrixReading.model_fields} - {
        *runs[0].recipe.reading.model_fields
    }
    for name in sorted(foreign & given.keys()):
        raise InputError(f"{name} is not a setting for the data of {runs[0].model.kind}.")
    return read_by_default(lambda settings: runs[0].recipe.read(path, settings), defaults, given)


def read_by_default(
    read: Callable[[dict[str, Any]], T], defaults: Mapping[str, Any], given: Mapping[str, Any]
) -> tuple[T, dict[str, Any]]:
    """A file that lacks the column that a run trained on may still have the usual one."""
    settings = {**defaults, **given}
    try:
        return read(settings), settings
    except MissingColumn as error:
        if (
            "text_field" in given
            or error.name != settings.get("text_field", "text")
            or error.name == "text"
        ):
            raise
        del settings["text_field"]
        with suppress(MissingColumn):
            found = read(settings)
            print(f'There is no column "{error.name}", which the run trained on. Reading "text".')
            return found, settings
        raise


def trained_columns(
    settings: Mapping[str, Any], options: Mapping[str, Any], given: Mapping[str, Any]
) -> dict[str, str]:
    """A column's number means nothing in a file with a header, nor its name in one without."""
    trained = settings.get("reading", {})
    if bool(trained.get("no_header")) != bool(given.get("no_header")):
        return {}
    names = ("text_field", "title_field") if options.get("conditional") else ("text_field",)
    return {name: trained[name] for name in names if trained.get(name)}
