"""The commands and their flags. Only flags that were typed reach a command. No torch here."""

import sys
from argparse import SUPPRESS, ArgumentParser, ArgumentTypeError
from collections.abc import Collection, Sequence
from contextlib import redirect_stdout
from typing import Any, NoReturn, get_args

from ppl_models.cli.settings import training_groups
from ppl_models.data.config import LengthConfig, MatrixConfig, ReadConfig
from ppl_models.models.norbert.config import ImputeConfig, MaskEvalConfig
from ppl_models.run.config import (
    EvalConfig,
    GenerationConfig,
    NewTopicsConfig,
    ReportConfig,
    SamplingConfig,
)
from ppl_models.run.registry import find_class, installed_names
from ppl_models.settings import Settings
from ppl_models.text.config import DecoderConfig, FirstStage
from ppl_models.train.config import TrainConfig

SCORING_FLAGS = ("particles", "estimator", "temperatures", "refine", "seed", "masking", "output")
_DATA = (
    "a .jsonl, .json, .csv, .tsv, .xlsx, .parquet or .txt file (or .gz), a folder of texts, or a "
    "prepared corpus"
)
_RUN = "a run's folder, or user/name[@revision] on the Hugging Face Hub"
_USING = "take the saved topics of this folder or file, and do not fit them again"
_CLASS = "FILE.py:Class"


class _Parser(ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"error: {message}. See `{self.prog} --help`.\n")


def parse(argv: Sequence[str]) -> dict[str, Any]:
    """The flags that were typed. `train` has the flags of the model that is named."""
    model = _model_named(argv[1:]) if "train" in argv[:1] else None
    parser = build_parser(
        model, is_positional=model is None or _flag_value(argv, "--model") is None
    )
    if model is None:
        return vars(parser.parse_args(argv))
    given, unknown = parser.parse_known_args(argv)
    flags = [each[2:].partition("=")[0] for each in unknown if each.startswith("--")]
    if unknown and not flags:
        parser.error(f"unrecognized arguments: {' '.join(unknown)}")
    # The model's settings refuse these, and name the nearest of their own.
    return vars(given) | {flag.replace("-", "_"): None for flag in flags}


def _flag_value(argv: Sequence[str], flag: str) -> str | None:
    peek = ArgumentParser(add_help=False, allow_abbrev=False)
    peek.add_argument(flag, dest="value", nargs="?")
    return peek.parse_known_args(argv)[0].value


def _model_named(argv: Sequence[str]) -> str | None:
    """--model, or else MODEL, which may stand after flags whose values look like it."""
    if (own := _flag_value(argv, "--model")) is not None:
        return own
    if argv and not argv[0].startswith("-"):
        return argv[0]
    names = installed_names("model")
    places = [at for at, each in enumerate(argv) if each in names or ".py:" in each]
    return argv[min(places, key=lambda at: argv[at - 1].startswith("-"))] if places else None


def build_parser(model: str | None = None, is_positional: bool = True) -> ArgumentParser:
    parser = _Parser(prog="ppl-models", description="Latent-variable models of text, in Pyro.")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    writing = (_generate, _interpolate, _rewrite)
    others = (_topics, _encode, _analyze, _impute, _bleu)
    for add_flags in (_demo, _prepare, _train, _evaluate, _compare, *writing, *others):
        command = commands.add_parser(
            add_flags.__name__[1:],
            help=add_flags.__doc__,
            description=add_flags.__doc__,
            argument_default=SUPPRESS,
            allow_abbrev=False,
        )
        add_flags(command)
        if add_flags is _train:
            _add_model(command, model, is_positional)
        command.add_argument("--json", action="store_true", help="print one JSON object")
    return parser


def _demo(command: ArgumentParser) -> None:
    """train on installed docstrings, then show their topics, new texts and a likelihood"""
    command.add_argument(
        "--minutes", type=float, default=2.0, help="how many minutes to train for (default: 2)"
    )
    command.add_argument("--out", metavar="RUN", help="keep the run in this folder")
    command.add_argument(
        "--report",
        metavar="FILE.html",
        help="the report's file (default: report.html in RUN, or in a new folder)",
    )
    _add(command, DecoderConfig, only=["decoder"])
    _add(command, TrainConfig, only=["seed", "device"])


def _prepare(command: ArgumentParser) -> None:
    """read, split and tokenise a corpus"""
    command.add_argument("data", metavar="DATA", help=_DATA)
    command.add_argument(
        "--out",
        metavar="FILE",
        help="save the prepared corpus, which any command then takes as DATA",
    )
    command.add_argument("--overwrite", action="store_true", help="replace a prepared corpus")
    command.add_argument(
        "--split",
        type=_shares,
        metavar="90,5,5",
        help="split it into train, valid and test, or into train and test",
    )
    _add(command, DecoderConfig, only=["decoder", "splitter"])
    _add_reading(command)


def _train(command: ArgumentParser) -> None:
    """train a model"""
    command.add_argument("--out", metavar="RUN", required=True, help="the run's folder")
    command.add_argument(
        "--valid",
        metavar="DATA",
        help="validation data; if not set, a small part of DATA is held out",
    )
    command.add_argument("--resume", action="store_true", help="go on from RUN's last checkpoint")
    command.add_argument("--overwrite", action="store_true", help="replace the run in RUN")
    command.add_argument(
        "--from",
        metavar="RUN",
        help="start from this run's model, and from the parts of its guide that fit",
    )
    command.add_argument(
        "--config", metavar="FILE.toml", help="read settings from this file; a flag overrides it"
    )


def _add_model(command: ArgumentParser, model: str | None, is_positional: bool) -> None:
    """The flags of this model's settings, or with None those that every model has."""
    if is_positional:
        names = ", ".join(installed_names("model"))
        command.add_argument("model", metavar="MODEL", help=f"{names}, or {_CLASS}")
    command.add_argument("data", metavar="DATA", help=f"{_DATA}; for vectors, .npy or HDF5")
    command.add_argument("--model", metavar=_CLASS, help="a model of your own, in place of MODEL")
    if model is None:
        command.epilog = "For a model's defaults and other flags, see `train MODEL --help`."
        _add(command.add_argument_group("training"), TrainConfig, with_defaults=False)
        return
    with redirect_stdout(sys.stderr):  # whatever a user's file prints is no part of the result
        model_class = find_class("model", model)
    command.description = f"train {model}"
    for title, groups in training_groups(model_class).items():
        section = command.add_argument_group(title)
        for group in groups:
            _add(section, group)


def _evaluate(command: ArgumentParser) -> None:
    """score a run: its likelihood and perplexity, or how well it fills masks"""
    command.add_argument("run", metavar="RUN", help=_RUN)
    _add_scoring(command)
    _add(
        command.add_argument_group("for a model that fills masks"),
        MaskEvalConfig,
        only=["masking", "output"],
    )
    command.add_argument("--out", metavar="FILE.csv", help="write a row for each document")
    command.add_argument(
        "--overwrite", action="store_true", help="replace the file that --out names"
    )
    command.add_argument(
        "--against", metavar="RUN", help="compare with this run, with a paired interval"
    )
    _add_custom_code(command)
    command.add_argument("--against-model", metavar=_CLASS, help="the other run's custom model")
    command.add_argument("--against-guide", metavar=_CLASS, help="the other run's custom guide")


def _compare(command: ArgumentParser) -> None:
    """score the guides of runs that have one model, in one table"""
    command.add_argument("runs", metavar="RUN", nargs="+", help=_RUN)
    _add_scoring(command)
    command.add_argument("--model", metavar=_CLASS, help="the runs' custom model")
    command.add_argument(
        "--guide", metavar=_CLASS, action="append", help="a custom guide's class; repeat for each"
    )
    command.add_argument(
        "--laplace", action="store_true", help="add the Laplace guide, which needs no training"
    )


def _generate(command: ArgumentParser) -> None:
    """generate new texts: from the prior, like given documents, or after an opening"""
    command.add_argument("run", metavar="RUN", help=_RUN)
    command.add_argument("-n", type=_count, help="how many texts (default: 3)")
    command.add_argument("--opening", metavar="TEXT", help="each text begins with this")
    command.add_argument(
        "--out",
        metavar="FILE.jsonl",
        help="save the texts in a file that any command takes as DATA",
    )
    command.add_argument(
        "--overwrite", action="store_true", help="replace the file that --out names"
    )
    like = command.add_argument_group("from posteriors")
    like.add_argument("--like", metavar="DATA", help="write one text for each of these documents")
    like.add_argument(
        "--keep",
        choices=["all", "global"],
        help="take all of each document's latents (default), or with global only z_t",
    )
    like.add_argument("--limit", type=_count, metavar="N", help="use only the first N documents")
    topic = command.add_argument_group("from a topic")
    topic.add_argument(
        "--topic", type=int, metavar="NUMBER", help="generate from the topic of this number"
    )
    topic.add_argument("--using", metavar="DIR", help=_USING)
    topic.add_argument(
        "--topics-of",
        metavar="DATA",
        help="or find them in these documents, as `analyze` does with the same --seed",
    )
    _add(topic, ReportConfig, only=["topics"])
    along = command.add_argument_group("moving z_t from one group of documents towards another")
    along.add_argument("--groups", metavar="DATA", help="the documents that make up the groups")
    along.add_argument("--by", metavar="FIELD", help="the column that groups them")
    along.add_argument(
        "--from", metavar="VALUE", help="its value in the first group; if not set, all documents"
    )
    along.add_argument("--to", metavar="VALUE", help="its value in the group to move towards")
    along.add_argument(
        "--strength",
        type=float,
        help="how far to move, in distances between the groups (default: 1)",
    )
    _add_writing(command)
    _add_reading(command)


def _interpolate(command: ArgumentParser) -> None:
    """generate texts along the line between two values of z_t"""
    command.add_argument("run", metavar="RUN", help=_RUN)
    command.add_argument(
        "-n", type=_count, default=5, help="how many texts, including both ends (default: 5)"
    )
    command.add_argument("--from", metavar="TEXT", help="the first end; if not set, a prior draw")
    command.add_argument("--to", metavar="TEXT", help="the other end")
    command.add_argument("--between", metavar="DATA", help="take the two ends from this file")
    _add_writing(command)
    _add_reading(command)


def _rewrite(command: ArgumentParser) -> None:
    """generate one sentence of a text anew"""
    command.add_argument("run", metavar="RUN", help=_RUN)
    command.add_argument("text", metavar="TEXT", help="the text itself")
    command.add_argument(
        "--sentence",
        type=int,
        required=True,
        metavar="I",
        help="the sentence to rewrite; 0 is the first, and -1 the last",
    )
    command.add_argument("-n", type=_count, default=3, help="how many versions (default: 3)")
    _add_writing(command)


def _topics(command: ArgumentParser) -> None:
    """find and save the topics of a file, or give new documents saved topics"""
    command.add_argument("data", metavar="DATA", help=_DATA)
    command.add_argument(
        "--out",
        metavar="DIR",
        help="the folder for the topics, their tables and the report; with --using it may also be "
        "a .csv file, and without it the documents' topics are printed",
    )
    command.add_argument("--overwrite", action="store_true", help="replace what --out holds")
    command.add_argument("--using", metavar="DIR", help=_USING)
    _add(command, NewTopicsConfig, only=NewTopicsConfig.model_fields.keys() - {"progress"})
    model = command.add_argument_group("the model")
    model.add_argument("--run", metavar="RUN", help="take this run's latents, and train nothing")
    _add_custom_code(model)
    _add(model, FirstStage)
    _add(model, DecoderConfig, only=["decoder"])
    _add(model, TrainConfig, only=["device"])
    _add(
        command.add_argument_group("reading DATA"),
        ReadConfig,
        only=ReadConfig.model_fields.keys() - {"title_field"},
    )


def _encode(command: ArgumentParser) -> None:
    """write the posterior of each document and sentence to HDF5"""
    _add_studying(command, "FILE.h5", "only the first N documents")
    _add(command, SamplingConfig)
    _add(command.add_argument_group("reading a matrix"), MatrixConfig)


def _analyze(command: ArgumentParser) -> None:
    """write a report on a corpus's topics and outliers, and on the run's health"""
    _add_studying(
        command, "FILE.html", "a random sample of N (default: all documents, or 20,000 vectors)"
    )
    command.add_argument(
        "--lm",
        metavar="RUN",
        help="a run of the plain decoder that was trained for as long, to compare with",
    )
    command.add_argument("--using", metavar="DIR", help=_USING)
    _add(command, ReportConfig, only=ReportConfig.model_fields.keys() - {"progress"})
    _add(command.add_argument_group("reading a matrix"), MatrixConfig)


def _add_studying(command: ArgumentParser, file: str, limit: str) -> None:
    command.add_argument("run", metavar="RUN", help=_RUN)
    command.add_argument("data", metavar="DATA", help=_DATA)
    command.add_argument("--out", metavar=file, required=True, help="the file to write")
    command.add_argument(
        "--overwrite", action="store_true", help="replace the file that --out names"
    )
    command.add_argument("--limit", type=_count, metavar="N", help=f"use {limit}")
    _add_custom_code(command)
    _add(command, TrainConfig, only=["device"])
    _add_reading(command)


def _impute(command: ArgumentParser) -> None:
    """fill each [MASK] in texts, or hide words and fill those"""
    command.add_argument("run", metavar="RUN", help="a run of a model that fills masks")
    command.add_argument("data", metavar="DATA", help=_DATA)
    _add(command, ImputeConfig, only=ImputeConfig.model_fields.keys() - {"progress"})
    command.add_argument("--limit", type=_count, metavar="N", help="use the first N texts")
    command.add_argument("--out", metavar="FILE", help="write the texts, with DATA's other columns")
    command.add_argument(
        "--overwrite", action="store_true", help="replace the file that --out names"
    )
    _add(command, TrainConfig, only=["device"])
    _add(
        command.add_argument_group("reading DATA"),
        ReadConfig,
        only=ReadConfig.model_fields.keys() - {"title_field"},
    )


def _bleu(command: ArgumentParser) -> None:
    """score generated texts by BLEU against real ones, and by self-BLEU"""
    command.add_argument("candidates", metavar="CANDIDATES", help=_DATA)
    command.add_argument(
        "references", metavar="REFERENCES", help="the real texts, in any of those formats"
    )
    command.add_argument(
        "--candidate-field", metavar="FIELD", help="the candidates' column, if not --text-field"
    )
    _add(command, ReadConfig, only=ReadConfig.model_fields.keys() - {"title_field"})


def _add_scoring(command: ArgumentParser) -> None:
    command.add_argument("data", metavar="DATA", help=_DATA)
    _add(command, EvalConfig, only=SCORING_FLAGS)
    command.add_argument(
        "--limit", type=_count, metavar="N", help="score only the first N documents"
    )
    _add(command, TrainConfig, only=["device"])
    _add_reading(command)
    _add(command.add_argument_group("reading a matrix"), MatrixConfig)


def _add_writing(command: ArgumentParser) -> None:
    writing = command.add_argument_group("generating")
    writing.add_argument("--title", help="the title, for a run that was trained with --title-field")
    writing.add_argument(
        "--field",
        type=_field,
        action="append",
        metavar="NAME=VALUE",
        help="a covariate's value; repeat for more",
    )
    _add_custom_code(writing)
    _add(writing, GenerationConfig)
    _add(writing, TrainConfig, only=["seed", "device"])


def _add_custom_code(command: Any) -> None:
    command.add_argument("--model", metavar=_CLASS, help="the run's custom model")
    command.add_argument("--guide", metavar=_CLASS, help="the run's custom guide")


def _add_reading(command: ArgumentParser) -> None:
    reading = command.add_argument_group("reading DATA")
    _add(reading, ReadConfig)
    _add(reading, LengthConfig)


def _add(
    command: Any,
    group: type[Settings],
    only: Collection[str] | None = None,
    with_defaults: bool = True,
) -> None:
    """A flag for each setting. Values stay strings: the group converts and checks them."""
    for name, about in group.model_fields.items():
        if only is not None and name not in only:
            continue
        flag, words = f"--{name.replace('_', '-')}", (about.description or "").replace("%", "%%")
        if about.annotation is bool and about.default is not True:
            command.add_argument(flag, action="store_true", help=words)
            continue
        if list[str] in get_args(about.annotation):  # --covariate a --covariate b
            command.add_argument(
                flag.removesuffix("s"), dest=name, action="append", metavar="NAME", help=words
            )
            continue
        has_default = about.default is not None and not about.is_required()
        if with_defaults and has_default and "(default: " not in words:
            words += f" (default: {about.default})"
        command.add_argument(flag, metavar=name.rpartition("_")[2].upper(), help=words)


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise ArgumentTypeError(f"{text} is not a whole number of 1 or more")
    return int(text)


def _field(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not (name and equals):
        raise ArgumentTypeError(f"{text} is not NAME=VALUE")
    return name, value


def _shares(text: str) -> list[float]:
    try:
        shares = [float(share) for share in text.split(",")]
    except ValueError:
        shares = []
    if len(shares) not in (2, 3):
        raise ArgumentTypeError(f"{text} is not two or three shares, such as 90,5,5")
    return shares
