"""`ppl-models topics`"""

import warnings
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ppl_models import analysis
from ppl_models.analysis.reading import copy_numbers, excerpt
from ppl_models.analysis.report import corpus_report
from ppl_models.analysis.topic_file import TOPICS_FILE
from ppl_models.analysis.topics import Topics
from ppl_models.cli.opening import inputs_of, open_run, read_whole
from ppl_models.cli.origins import build_pair
from ppl_models.cli.printing import printable, records
from ppl_models.cli.topic_tables import document_table, passage_table, topic_table
from ppl_models.data.config import ReadConfig
from ppl_models.data.corpus import Corpus
from ppl_models.data.files import OutputFile
from ppl_models.data.lengths import report_skips
from ppl_models.data.pieces import passages_of
from ppl_models.data.spreadsheet import write_spreadsheet
from ppl_models.data.table_writing import records_of
from ppl_models.errors import InputError, counted
from ppl_models.run.config import NewTopicsConfig, TopicsConfig
from ppl_models.run.fit import fit
from ppl_models.run.registry import installed_class
from ppl_models.run.run import Run
from ppl_models.seeding import seeded
from ppl_models.text.config import FirstStage
from ppl_models.text.two_stages import usual_topic_steps
from ppl_models.train.snapshots import is_run
from ppl_models.train.state import steps_in

_RUN, _REPORT, _DOCUMENTS = "run", "report.html", "documents.csv"
_TABLES = ("topics.csv", _DOCUMENTS, "passages.csv")
_OF_TRAINING = ("topic_steps", "decoder")


def run(given: dict[str, Any]) -> dict[str, Any]:
    options, is_new = NewTopicsConfig.pick(given), "using" not in given
    _refuse_unused(given)
    if not is_new:
        saved = Path(given["using"]).expanduser()
        given.setdefault("run", str((saved.parent if saved.is_file() else saved) / _RUN))
    files = _files(given, [TOPICS_FILE] if is_new else [])
    if "run" in given:
        trained = open_run(given)
        known = None if is_new else Topics.load(given["using"], trained)
        corpus, reading = read_whole([trained], given["data"], given)
    else:
        reading, known = given, None
        corpus = Corpus.read(given["data"], **ReadConfig.pick(given).model_dump())
    _require_fields(corpus, options)
    if "run" not in given:
        trained = _first_stage(corpus, given, options.seed)
    if known is None:
        print("Finding the topics.")
        stop_words = options.stop_words or ()
        found = analysis.topics(
            trained, corpus, options.topics, stop_words=stop_words, seed=options.seed
        )
    else:
        found = known.on(corpus)
    cells = records_of(
        Path(given["data"]).expanduser(), ReadConfig.pick(reading), corpus, found.rows
    )
    documents = document_table(found, [cells.get(row, {}) for row in found.rows])
    if is_new:  # first, since they took the longest
        folder = files[TOPICS_FILE].path.with_name(_RUN)
        if trained.folder is None or trained.folder.resolve() != folder.resolve():
            trained.settings["reading"] = ReadConfig.pick(reading).model_dump()  # for --using
            trained.save(folder, overwrite="overwrite" in given)
        found.save(files[TOPICS_FILE].path, overwrite="overwrite" in given)
    for name, table in zip(
        _TABLES, (topic_table(found), documents, passage_table(found)), strict=True
    ):
        if name in files:
            write_spreadsheet(files[name], table)
    if _REPORT in files:
        files[_REPORT].write_text(corpus_report(found, corpus, TopicsConfig.pick(given)))
    return {
        "topics": records(found.table.reset_index()),
        "documents": records(documents[["row", "topic", "name", "probability"]]),
        "out": given.get("out"),
        "files": [str(each.path) for each in files.values()],
        "_topics": found,
    }


def _refuse_unused(given: Mapping[str, Any]) -> None:
    unused = {"using": ("topics", "stop_words", *_OF_TRAINING), "run": _OF_TRAINING}
    for flag, others in unused.items():
        if flag in given and (name := next((e for e in others if e in given), None)):
            other = name.replace("_", "-").replace("words", "word")
            raise InputError(f"--{flag} takes what exists already, so leave out --{other}.")
    if not given.keys() & {"using", "run"} and given.keys() & {"model", "guide"}:
        raise InputError("--model and --guide are the classes of the run that --run names.")
    if not given.keys() & {"using", "out"}:
        raise InputError("Give --out DIR to find topics, or --using DIR to assign saved ones.")


def _files(given: Mapping[str, Any], more: Iterable[str]) -> dict[str, OutputFile]:
    """By their usual names. Making them checks that they can be written."""
    if "out" not in given:
        return {}
    out, overwrite, inputs = Path(given["out"]).expanduser(), "overwrite" in given, inputs_of(given)
    if "using" in given and out.suffix.lower() == ".csv":
        return {_DOCUMENTS: OutputFile(out, overwrite, inputs)}
    if (data := Path(given["data"]).expanduser().resolve()) in (out.resolve() / _RUN).parents:
        raise InputError(f"{out} would become a part of {data}. Choose another --out.")
    if "using" not in given and (out / _RUN).exists() and not (overwrite and is_run(out / _RUN)):
        raise InputError(f"{out / _RUN} exists. To replace a run there, pass --overwrite.")
    return {name: OutputFile(out / name, overwrite, inputs) for name in (*more, *_TABLES, _REPORT)}


def _require_fields(corpus: Corpus, options: TopicsConfig) -> None:
    """Before the training, since a name may be mistyped."""
    report_skips(len(corpus), () if corpus else corpus.skipped)
    names = dict.fromkeys(name for each in corpus for name in each.fields)
    for field in filter(None, (options.by, options.cluster)):
        if field not in names:
            has = ", ".join(map(str, names)) or "none"
            raise InputError(f'The documents have no field "{field}" (they have: {has}).')


def _first_stage(corpus: Corpus, given: Mapping[str, Any], seed: int) -> Run:
    """HT-HVAE, trained on the distinct passages with token counts in its decoder's place."""
    every = [passage for whole in corpus.whole() for _, passage in passages_of(whole)]
    if len(every) < 2:
        raise InputError("Finding topics takes 2 documents or more.")
    _, firsts = np.unique(copy_numbers(each.text for each in every), return_index=True)
    passages = Corpus([every[at] for at in firsts])
    print(f"Learning from {counted(len(passages), 'different passage')}.")
    with seeded(seed, torch.device("cpu")):
        model, guide = build_pair(installed_class("model", "ht-hvae"), given, passages)
    if (steps := FirstStage.pick(given).topic_steps) is None:
        steps = usual_topic_steps(len(passages))
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Split ")  # a short context's pieces are passages too
        trained = fit(
            model,
            guide,
            passages,
            steps=0,
            topic_steps=steps,
            valid_size=0,
            skip_check=True,  # which would run the decoder
            seed=seed,
            device=given.get("device"),
        )
    if len(steps_in(trained.history)) < steps:  # `fit` has taken a Ctrl-C
        raise KeyboardInterrupt
    return trained


def show(result: dict[str, Any]) -> str:
    found = result["_topics"]
    if result["out"]:
        return printable(f"{found!r}\n\n{found.verdict}\n\nWrote {', '.join(result['files'])}.")
    lines = (
        f"row {e['row']:<6} " + ("no text" if e["topic"] is None else _assigned(e, text))
        for e, text in zip(result["documents"], found.texts.texts, strict=True)
    )
    return printable("\n".join(lines))


def _assigned(document: Mapping[str, Any], text: str) -> str:
    name, share = excerpt(document["name"], 32), document["probability"]
    return f"topic {document['topic']:<2} {share:4.0%}  {name:<32}  {excerpt(text, 40)}"
