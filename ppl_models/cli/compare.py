"""`ppl-models compare`"""

import textwrap
from itertools import cycle
from typing import Any

import pandas as pd
import torch

from ppl_models.cli.opening import open_run, read_for
from ppl_models.cli.printing import records
from ppl_models.errors import InputError, counted
from ppl_models.guides import Laplace
from ppl_models.protocol import options_of
from ppl_models.run.compare import compare
from ppl_models.run.config import EvalConfig
from ppl_models.run.run import Run
from ppl_models.run.storage import StoredRun
from ppl_models.train.weights import weights_of

_HEADINGS = {
    "elbo": "ELBO",
    "elbo_se": "±",
    "kl_to_posterior": "KL to posterior",
    "log_likelihood": "log p(x)",
    "ess": "ESS",
}


def run(given: dict[str, Any]) -> dict[str, Any]:
    scoring = EvalConfig.pick(given).model_dump()
    abouts = {folder: StoredRun(folder).index["guide"] for folder in given["runs"]}
    for folder in (folder for folder, about in abouts.items() if about is None):
        raise InputError(f"{folder} has no guide to compare. See `evaluate --against`.")
    files = _files_by_run(abouts, given.pop("guide", []))
    first, guides = None, {}
    for folder, about in abouts.items():
        own = {"guide": files[folder]} if folder in files else {}
        opened = open_run({**given, "run": folder, **own})
        if first is None:
            first = opened
        elif not _same_model(first, opened):
            raise InputError(
                f"{folder} has another model than {given['runs'][0]}. Fit its guide with "
                "`train --from RUN --freeze-model`, or compare models with `evaluate --against`."
            )
        guides[f"{folder} ({about['name']})"] = opened.guide
    assert first is not None
    guides |= {"laplace": Laplace(first.model)} if given.get("laplace") else {}
    corpus = read_for([first], given["data"], given)
    table = compare(first.model, guides, corpus, **scoring)
    del scoring["progress"]
    scoring |= table.attrs
    rows = records(table.reset_index())
    return {
        "guides": rows,
        "documents": corpus.source_count,
        "skipped": len(corpus.skipped),
        **scoring,
    }


def _files_by_run(abouts: dict[str, Any], choices: list[str]) -> dict[str, str]:
    """One file serves every run of its class's name. Several of one name go in the runs' order."""
    files: dict[str, str] = {}
    for name in {choice.rpartition(":")[2] for choice in choices}:
        own = [choice for choice in choices if choice.rpartition(":")[2] == name]
        runs = [run for run, about in abouts.items() if about["custom"] and about["name"] == name]
        if not runs or len(own) not in (1, len(runs)):
            raise InputError(
                f"--guide names {name} {counted(len(own), 'time')}, and it is the custom guide of "
                f"{counted(len(runs), 'run')}. Give it once, or for each of them in their order."
            )
        files |= dict(zip(runs, cycle(own)))
    return files


def _same_model(one: Run, other: Run) -> bool:
    ours, theirs = weights_of(one.model), weights_of(other.model)
    return (
        (options_of(one.model), ours.keys()) == (options_of(other.model), theirs.keys())
    ) and all(torch.equal(ours[name], theirs[name]) for name in ours)


def show(result: dict[str, Any]) -> str:
    table = pd.DataFrame(result["guides"]).set_index("guide").astype(float)
    is_annealed = result["estimator"] == "ais"
    table = table.drop(columns=["gap"] if is_annealed else [])
    # The first row does not differ from itself, and a 0 would read as an exact figure.
    table.loc[table.index[0], ["elbo_se"] if is_annealed else ["elbo_se", "se"]] = None
    text = (
        table.rename_axis(None)
        .rename(columns=_HEADINGS)
        .to_string(float_format="{:.2f}".format, formatters={"loose": "{:.0%}".format}, na_rep="")
    )
    about = (
        "log p(x) is by annealing, and se is its Monte Carlo error. ESS is that of the guide's own "
        "draws."
        if is_annealed
        else "se is the same for log p(x). Unless that is exact, the KL is from the highest bound, "
        "and may be too low: try --estimator ais."
    )
    return f"{text}\n\n" + textwrap.fill(
        f"Nats a document, over {result['documents']:,} with {result['particles']} particles. ± is "
        f"the standard error of the ELBO's difference from the first row. {about}",
        100,
    )
