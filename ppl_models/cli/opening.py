"""How the commands that use a run open it, and read documents for it."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar, get_args

from ppl_models.cli.columns import defaults_for
from ppl_models.data.config import LengthConfig, MatrixConfig, ReadConfig
from ppl_models.data.corpus import Corpus, read_start
from ppl_models.data.files import OutputFile
from ppl_models.data.prepared import part_names
from ppl_models.data.sources import MissingColumn
from ppl_models.data.vectors import Vectors
from ppl_models.errors import InputError
from ppl_models.protocol import Model, kind_of, options_of
from ppl_models.run.config import settings_of
from ppl_models.run.documents import filtered_by_length
from ppl_models.run.registry import Role, find_class
from ppl_models.run.run import Run, load
from ppl_models.run.storage import StoredRun
from ppl_models.train.snapshots import files_of_run

T = TypeVar("T")

# The arguments that name what a command reads.
_READ = (
    "data",
    "valid",
    "like",
    "groups",
    "topics_of",
    "using",
    "condition",
    "config",
    "decoder",
    "encoder",
)
_CODE, _RUNS = ("model", "guide", "against_model", "against_guide"), ("run", "against", "lm")


def open_run(given: Mapping[str, Any], run: str = "run", *, needs_guide: bool = True) -> Run:
    """`run` names the argument that holds the folder. That of "against" has its own flags."""
    index, classes = StoredRun(given[run]).index, {}
    for role in get_args(Role):
        flag, about = role if run == "run" else f"{run}_{role}", index[role]
        if flag in given:
            classes[role] = find_class(role, given[flag])
        elif about and about["custom"] and (needs_guide or role == "model"):
            name = about.get("name") or about.get("class", "Class")
            raise InputError(
                f"{given[run]} has the custom {role} {name}, whose code a run does not keep. "
                f"Pass --{flag.replace('_', '-')} FILE.py:{name}."
            )
    return load(given[run], **classes, device=given.get("device", "auto"))


def read_data(model: Model, path: str, settings: Mapping[str, Any]) -> Any:
    """As this model, or model's class, takes a file."""
    if _is_matrix(model, path):
        return Vectors.read(path, **MatrixConfig.pick(settings).model_dump())
    return Corpus.read(path, **ReadConfig.pick(settings).model_dump())


def _is_matrix(model: Model, path: str) -> bool:
    return settings_of(model).reading is MatrixConfig or Path(path).suffix.lower() == ".npy"


def inputs_of(given: Mapping[str, Any]) -> list[Path]:
    """Every file and folder that a command's arguments may name for reading."""
    named = [given[name] for name in _READ if name in given]
    named += [given[name].rpartition(":")[0] for name in _CODE if name in given]
    runs = [file for name in _RUNS for file in files_of_run(given.get(name))]
    return [*(Path(each).expanduser() for each in named if each), *runs]


def fields_of(given: Mapping[str, Any]) -> dict[str, str] | None:
    return dict(given["field"]) if "field" in given else None


def output_of(given: Mapping[str, Any]) -> OutputFile:
    """The file that --out names."""
    return OutputFile(given["out"], given.get("overwrite", False), inputs_of(given))


def read_for(runs: Sequence[Run], path: str, given: Mapping[str, Any]) -> Any:
    """The documents as every run takes them. Columns default to those that the runs trained on."""

    def enough(settings: dict[str, Any]) -> Any:
        """A start of the file in which more than --limit documents are kept, or else all of it."""
        count, reading = 2 * given["limit"], ReadConfig.pick(settings)
        while True:
            start, is_all = read_start(path, reading, count)
            with warnings.catch_warnings(action="ignore"):  # the last filtering gives them
                if is_all or _filtered(runs, start, given).source_count > given["limit"]:
                    return start
            count *= 4

    is_limited = "limit" in given and not _is_matrix(runs[0].model, path)
    corpus, _ = read_whole(runs, path, given, enough if is_limited else None)
    corpus = _filtered(runs, corpus, given)
    return corpus.head(given.get("limit", len(corpus)))


def _filtered(runs: Sequence[Run], corpus: Any, given: Mapping[str, Any]) -> Any:
    lengths = LengthConfig.pick(given)
    corpus = filtered_by_length(runs[0].model, corpus, lengths)
    for other in runs[1:]:
        corpus = filtered_by_length(
            other.model, corpus, LengthConfig.parse({"skip_long": lengths.skip_long})
        )
    return corpus


def read_whole(
    runs: Sequence[Run],
    path: str,
    given: Mapping[str, Any],
    read: Callable[[dict[str, Any]], Any] | None = None,
) -> tuple[Any, dict[str, Any]]:
    """All the data, or what `read` takes of it, and the settings that it was read with."""
    defaults: dict[str, Any] = {"part": "test"} if part_names(Path(path)) else {}
    for each in runs:
        trained = trained_columns(each.settings, options_of(each.model), given)
        for name, column in defaults_for(path, trained).items():
            if defaults.setdefault(name, column) != column and name not in given:
                raise InputError(
                    f'One run trained on the column "{defaults[name]}", and the other on '
                    f'"{column}". Choose with --{name.replace("_", "-")}.'
                )
    foreign = {*ReadConfig.model_fields, *MatrixConfig.model_fields} - {
        *settings_of(runs[0].model).reading.model_fields
    }
    for name in sorted(foreign & given.keys()):
        raise InputError(f"{name} is not a setting for the data of {kind_of(runs[0].model)}.")
    return read_by_default(
        read or (lambda settings: read_data(runs[0].model, path, settings)), defaults, given
    )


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
    trained = settings.get("reading")
    if not isinstance(trained, Mapping):  # the settings may be a script's
        return {}
    if bool(trained.get("no_header")) != bool(given.get("no_header")):
        return {}
    names = ("text_field", "title_field") if options.get("conditional") else ("text_field",)
    return {name: trained[name] for name in names if trained.get(name)}
