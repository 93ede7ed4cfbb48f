"""The commands and their flags. Only flags that were typed reach a command. No torch here."""

from argparse import SUPPRESS, ArgumentParser, ArgumentTypeError
from collections.abc import Collection
from typing import Any, NoReturn

from ppl_models.data.options import Lengths, MatrixReading, Reading
from ppl_models.models.options import (
    ARAEOptions,
    Conditioning,
    EncoderOptions,
    GMVAEOptions,
    HVAEOptions,
    LatentOptions,
    NoRBERTOptions,
    OptimusOptions,
    Seq2SeqOptions,
)
from ppl_models.nets.options import Sampling
from ppl_models.recipes import MODELS
from ppl_models.recipes.options import (
    SCORING_FLAGS,
    DocumentGuideChoice,
    Drawing,
    GuideChoice,
    HoleScoring,
    Imputing,
    Reporting,
    Scoring,
    VectorGuideChoice,
)
from ppl_models.settings import Settings
from ppl_models.train.options import (
    ARAETraining,
    GMVAETraining,
    HVAETraining,
    ImputerTraining,
    OptimusTraining,
    Seq2SeqTraining,
    Training,
)

_DATA = (
    "a .jsonl, .json, .csv, .tsv, .xlsx, .parquet or .txt file (or .gz), a folder of texts, or a "
    "prepared corpus"
)
_BASELINES: dict[str, tuple[type[Settings], ...]] = {
    "optimus": (OptimusOptions, DocumentGuideChoice, OptimusTraining),
    "hvae": (HVAEOptions, DocumentGuideChoice, HVAETraining),
    "arae": (ARAEOptions, ARAETraining),
}
_IMPUTERS: dict[str, tuple[type[Settings], ...]] = {
    "norbert": (NoRBERTOptions, ImputerTraining),
    "seq2seq": (Seq2SeqOptions, Seq2SeqTraining),
}


class _Parser(ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"error: {message}. See `{self.prog} --help`.\n")


def build_parser() -> ArgumentParser:
    parser = _Parser(prog="ppl-models", description="Latent-variable models of text, in Pyro.")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    writing = (_generate, _interpolate, _rewrite)
    others = (_encode, _analyze, _impute, _bleu)
    for add_flags in (_demo, _prepare, _train, _evaluate, _compare, *writing, *others):
        command = commands.add_parser(
            add_flags.__name__[1:],
            help=add_flags.__doc__,
            description=add_flags.__doc__,
            argument_default=SUPPRESS,
            allow_abbrev=False,
        )
        add_flags(command)
        command.add_argument("--json", action="store_true", help="print one JSON object")
    return parser


def _demo(command: ArgumentParser) -> None:
    """train, score, generate and write a report, on text that ships with Python"""
    command.add_argument("--minutes", type=float, default=2.0, help="of training (default: 2)")
    command.add_argument("--out", metavar="RUN", help="keep the run in this folder")
    command.add_argument(
        "--report", metavar="FILE.html", help="(default: report.html in RUN, or in a new folder)"
    )
    _add(command, LatentOptions, only=["decoder"])
    _add(command, Training, only=["seed", "device"])


def _prepare(command: ArgumentParser) -> None:
    """read, split and tokenise a corpus"""
    command.add_argument("data", metavar="DATA", help=_DATA)
    command.add_argument("--out", metavar="FILE", help="keep the result, which is then valid DATA")
    command.add_argument("--overwrite", action="store_true", help="replace a prepared corpus")
    command.add_argument(
        "--split", type=_shares, metavar="90,5,5", help="shares of train,valid,test or train,test"
    )
    _add(command, LatentOptions, only=["decoder", "splitter"])
    _add_reading(command)


def _train(command: ArgumentParser) -> None:
    """train a model"""
    command.add_argument("model", metavar="MODEL", choices=MODELS, help=", ".join(MODELS))
    command.add_argument("data", metavar="DATA", help=_DATA)
    command.add_argument("--out", metavar="RUN", required=True, help="the run's folder")
    command.add_argument("--valid", metavar="DATA", help="if not set, a small part is held out")
    command.add_argument("--resume", action="store_true", help="go on from RUN's last checkpoint")
    command.add_argument("--overwrite", action="store_true", help="replace the run in RUN")
    command.add_argument(
        "--from", metavar="RUN", help="start from this run's model, and what fits of its guide"
    )
    command.add_argument("--config", metavar="FILE.toml", help="any settings below; flags win")
    training = command.add_argument_group("training")
    _add(training, Training)
    _add(training, GMVAETraining, whose="gmvae")
    model = command.add_argument_group("ht-hvae, ht-vae and lm")
    for group in (LatentOptions, GuideChoice, EncoderOptions):
        _add(model, group)
    baselines = command.add_argument_group("optimus, hvae and arae")
    for whose, groups in _BASELINES.items():
        for own in groups:
            _add(baselines, own, whose=whose)
    gmvae = command.add_argument_group("gmvae, whose DATA is a .npy or HDF5 file")
    for each in (GMVAEOptions, Conditioning, VectorGuideChoice, MatrixReading):
        _add(gmvae, each, whose="gmvae")
    imputers = command.add_argument_group("norbert and seq2seq, which take gmvae's sizes too")
    for whose, groups in _IMPUTERS.items():
        for own in groups:
            _add(imputers, own, whose=whose)
    _add_reading(command)


def _evaluate(command: ArgumentParser) -> None:
    """score a run: its likelihood and perplexity, or how well it fills holes"""
    command.add_argument("run", metavar="RUN", help="a run's folder")
    _add_scoring(command)
    _add(command.add_argument_group("norbert and seq2seq"), HoleScoring, only=["masking", "output"])
    command.add_argument("--out", metavar="FILE.csv", help="write a row for each document")
    command.add_argument("--overwrite", action="store_true", help="replace that file")
    command.add_argument("--against", metavar="RUN", help="compare, with a paired interval")
    command.add_argument("--guide", metavar="FILE.py:Class", help="the run's custom guide")
    command.add_argument("--against-guide", metavar="FILE.py:Class", help="the other run's")


def _compare(command: ArgumentParser) -> None:
    """score the guides of runs that have one model, in one table"""
    command.add_argument("runs", metavar="RUN", nargs="+", help="a run's folder")
    _add_scoring(command)
    command.add_argument(
        "--guide", metavar="FILE.py:Class", action="append", help="for each custom guide"
    )


def _generate(command: ArgumentParser) -> None:
    """write new texts: from the prior, like given documents, or after an opening"""
    command.add_argument("run", metavar="RUN", help="a run's folder")
    command.add_argument("-n", type=_count, help="how many (default: 3)")
    command.add_argument("--opening", metavar="TEXT", help="each text begins with this")
    command.add_argument("--out", metavar="FILE.jsonl", help="write the texts, which are then DATA")
    command.add_argument("--overwrite", action="store_true", help="replace that file")
    like = command.add_argument_group("from posteriors")
    like.add_argument("--like", metavar="DATA", help="write one text for each of these documents")
    like.add_argument("--keep", choices=["all", "global"], help="all latents (default), or z_t")
    like.add_argument("--limit", type=_count, metavar="N", help="use the first N that are kept")
    along = command.add_argument_group("moving z_t from one group of documents towards another")
    along.add_argument("--groups", metavar="DATA", help="the documents")
    along.add_argument("--by", metavar="FIELD", help="the column that groups them")
    along.add_argument("--from", metavar="VALUE", help="its value in the first group")
    along.add_argument("--to", metavar="VALUE", help="and in the second")
    along.add_argument("--strength", type=float, help="times their distance (default: 1)")
    _add_writing(command)
    _add_reading(command)


def _interpolate(command: ArgumentParser) -> None:
    """write texts along the line between two values of z_t"""
    command.add_argument("run", metavar="RUN", help="a run's folder")
    command.add_argument("-n", type=_count, default=5, help="texts, with both ends (default: 5)")
    command.add_argument("--from", metavar="TEXT", help="the first end; if not set, a prior draw")
    command.add_argument("--to", metavar="TEXT", help="the other end")
    command.add_argument("--between", metavar="DATA", help="or a file of two documents")
    _add_writing(command)
    _add_reading(command)


def _rewrite(command: ArgumentParser) -> None:
    """write one sentence of a text anew"""
    command.add_argument("run", metavar="RUN", help="a run's folder")
    command.add_argument("text", metavar="TEXT", help="the text itself")
    command.add_argument(
        "--sentence", type=int, required=True, metavar="I", help="0 is the first, and -1 the last"
    )
    command.add_argument("-n", type=_count, default=3, help="how many versions (default: 3)")
    _add_writing(command)


def _encode(command: ArgumentParser) -> None:
    """write the posterior of each document and sentence to HDF5"""
    _add_studying(command, "FILE.h5", "the first N that are kept")
    _add(command, Drawing)


def _analyze(command: ArgumentParser) -> None:
    """write a report on a run's latents, as one HTML file"""
    _add_studying(
        command, "FILE.html", "a random sample of N (default: 200 documents, or 20,000 vectors)"
    )
    command.add_argument("--lm", metavar="RUN", help="the plain decoder, trained for as long")
    _add(command, Reporting, only=Reporting.model_fields.keys() - {"progress"})
    _add(command.add_argument_group("reading a matrix, for gmvae"), MatrixReading)


def _add_studying(command: ArgumentParser, file: str, limit: str) -> None:
    command.add_argument("run", metavar="RUN", help="a run's folder")
    command.add_argument("data", metavar="DATA", help=_DATA)
    command.add_argument("--out", metavar=file, required=True, help="the file to write")
    command.add_argument("--overwrite", action="store_true", help="replace that file")
    command.add_argument("--limit", type=_count, metavar="N", help=f"use {limit}")
    command.add_argument("--guide", metavar="FILE.py:Class", help="the run's custom guide")
    _add(command, Training, only=["device"])
    _add_reading(command)


def _impute(command: ArgumentParser) -> None:
    """fill each [MASK] in texts, or hide words and fill those"""
    command.add_argument("run", metavar="RUN", help="a run of norbert or seq2seq")
    command.add_argument("data", metavar="DATA", help=_DATA)
    _add(command, Imputing, only=Imputing.model_fields.keys() - {"progress"})
    command.add_argument("--limit", type=_count, metavar="N", help="use the first N texts")
    command.add_argument("--out", metavar="FILE", help="write the texts, with DATA's other columns")
    command.add_argument("--overwrite", action="store_true", help="replace that file")
    _add(command, Training, only=["device"])
    _add(
        command.add_argument_group("reading DATA"),
        Reading,
        only=Reading.model_fields.keys() - {"title_field"},
    )


def _bleu(command: ArgumentParser) -> None:
    """score generated texts by BLEU against real ones, and by self-BLEU"""
    command.add_argument("candidates", metavar="CANDIDATES", help=_DATA)
    command.add_argument("references", metavar="REFERENCES", help="the same")
    command.add_argument(
        "--candidate-field", metavar="FIELD", help="the candidates' column, if not --text-field"
    )
    _add(command, Reading, only=Reading.model_fields.keys() - {"title_field"})


def _add_scoring(command: ArgumentParser) -> None:
    command.add_argument("data", metavar="DATA", help=_DATA)
    _add(command, Scoring, only=SCORING_FLAGS)
    command.add_argument(
        "--limit", type=_count, metavar="N", help="score the first N that are kept"
    )
    _add(command, Training, only=["device"])
    _add_reading(command)
    _add(command.add_argument_group("reading a matrix, for gmvae"), MatrixReading)


def _add_writing(command: ArgumentParser) -> None:
    writing = command.add_argument_group("writing")
    writing.add_argument("--title", help="for a run that was trained with --title-field")
    writing.add_argument("--guide", metavar="FILE.py:Class", help="the run's custom guide")
    _add(writing, Sampling)
    _add(writing, Training, only=["seed", "device"])


def _add_reading(command: ArgumentParser) -> None:
    reading = command.add_argument_group("reading DATA")
    _add(reading, Reading)
    _add(reading, Lengths)


def _add(
    command: Any, group: type[Settings], only: Collection[str] | None = None, whose: str = ""
) -> None:
    """A flag for each setting. Values stay strings: the group converts and checks them.

    If another model has the flag already, its help gains what differs for `whose`.
    """
    for name, about in group.model_fields.items():
        if only is not None and name not in only:
            continue
        flag = f"--{name.replace('_', '-')}"
        default = "" if about.default is None else f" (default: {about.default})"
        if (shared := command._option_string_actions.get(flag)) is not None:
            new = [part for part in (about.description or "", default) if part not in shared.help]
            shared.help += f". For {whose}: {''.join(new).strip(' ()')}" * bool(new)
        elif about.annotation is bool:
            command.add_argument(flag, action="store_true", help=about.description)
        else:
            metavar = name.rpartition("_")[2].upper()
            command.add_argument(flag, metavar=metavar, help=f"{about.description}{default}")


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise ArgumentTypeError(f"{text} is not a whole number of 1 or more")
    return int(text)


def _shares(text: str) -> list[float]:
    try:
        shares = [float(share) for share in text.split(",")]
    except ValueError:
        shares = []
    if len(shares) not in (2, 3):
        raise ArgumentTypeError(f"{text} is not two or three shares, such as 90,5,5")
    return shares
