"""`ppl-models train`"""

import time
from functools import partial
from pathlib import Path
from typing import Any

import torch

from ppl_models import processes
from ppl_models.cli.columns import defaults_for, read_second_file
from ppl_models.cli.opening import inputs_of, read_by_default, read_data, trained_columns
from ppl_models.cli.origins import build_pair, reopen, start_from
from ppl_models.cli.printing import table
from ppl_models.cli.settings import training_settings
from ppl_models.data.config import LengthConfig
from ppl_models.data.lengths import report_skips
from ppl_models.data.prepared import part_names
from ppl_models.data.vectors import Vectors
from ppl_models.errors import InputError, counted
from ppl_models.hardware import pick_device, pick_precision
from ppl_models.run.config import settings_of
from ppl_models.run.documents import counts_tokens, filtered_by_length
from ppl_models.run.fit import Training, claimed
from ppl_models.run.registry import find_class
from ppl_models.run.resuming import run_to_resume, training_config
from ppl_models.run.run import Run
from ppl_models.run.scores import kl_levels
from ppl_models.run.storage import StoredRun
from ppl_models.seeding import seeded
from ppl_models.train.logs import summarise
from ppl_models.train.parallel import as_launched


def run(given: dict[str, Any]) -> dict[str, Any]:
    inputs = inputs_of(given)
    choice, data, valid_data = given.pop("model"), given.pop("data"), given.pop("valid", None)
    folder = Path(given.pop("out")).expanduser()
    resume, overwrite = given.pop("resume", False), given.pop("overwrite", False)
    origin = StoredRun(given.pop("from")) if "from" in given else None
    model_class, kind = find_class("model", choice), choice.rpartition(":")[2]
    groups, settings = settings_of(model_class), training_settings(kind, model_class, given)
    if origin is not None and origin.folder.resolve() == folder.resolve():
        raise InputError("--from and --out name one folder. To go on with a run, use --resume.")
    with claimed(folder, resume or overwrite, inputs):
        stored = run_to_resume(folder, resume, overwrite)
        training = {k: value for k, value in settings.items() if k in groups.training.model_fields}
        config = as_launched(training_config(training, stored, groups.training))
        device = pick_device(config.device)
        defaults = {}
        if stored is not None:
            defaults = stored.settings["reading"]
        elif origin is not None:
            defaults = trained_columns(origin.settings, origin.index["model"]["options"], settings)
        elif config.trains_guide_alone:
            raise InputError("--freeze-model needs a trained model: pass --from RUN.")
        train, valid, settings = _read(model_class, data, valid_data, defaults, settings)
        began = time.monotonic()
        report_skips(len(train), () if train else train.skipped)  # before any network is loaded
        with seeded(config.seed, torch.device("cpu")):
            if stored is not None:
                model, guide = reopen(stored, choice, settings)
            elif origin is not None:
                model, guide = start_from(origin, choice, settings)
            else:
                model, guide = build_pair(model_class, settings, train)
        lengths = LengthConfig.pick(settings)
        train, valid = (
            None if part is None else filtered_by_length(model, part, lengths)
            for part in (train, valid)
        )
        precision = str(pick_precision(config.precision, device)).removeprefix("torch.")
        others = f", with {processes.count() - 1} more beside it," if processes.count() > 1 else ""
        print(f"Training {kind} on {device}{others} in {precision}.")
        reading = groups.reading.pick(settings).model_dump() | lengths.model_dump()
        trained = Run(model, guide, settings=training)
        outcome = Training(trained, folder, stored, began).on(train, valid, reading)
    sizes = {
        name: trained.settings["data"][name] for name in ("documents", "valid_documents", "skipped")
    }
    noun = "vector" if isinstance(train, Vectors) else "document"
    return {
        **summarise(trained.history),
        **sizes,
        **outcome._asdict(),
        "run": str(folder),
        "model": kind,
        "_nouns": (noun, "token" if counts_tokens(model) else noun),
    }


def _read(
    model_class: Any, data: str, valid: str | None, defaults: dict[str, Any], given: dict[str, Any]
) -> tuple[Any, Any, dict[str, Any]]:
    """The training data, any validation data, and the settings that the first was read with.

    A corpus that was split gives its train part, and its valid part unless --valid is set.
    """

    def read(path: str, part: str | None, settings: dict[str, Any]) -> Any:
        return read_data(model_class, path, settings | {"part": part})

    part = (defaults | given).get("part") or ("train" if part_names(Path(data)) else None)
    if valid is None and part == "train" and "valid" in part_names(Path(data)):
        valid = data
    train, settings = read_by_default(
        partial(read, data, part), defaults_for(data, defaults), given
    )
    if valid is None:
        return train, None, settings
    if Path(settings.get("condition") or "").expanduser().is_file():
        raise InputError(
            "--condition names a file, which has no conditions for --valid. Keep the vectors and "
            "conditions of each in one HDF5 file, or leave out --valid."
        )
    read_valid = partial(read, valid, "valid" if part_names(Path(valid)) else None)
    held_out, _ = read_by_default(
        partial(read_second_file, read_valid), defaults_for(valid, defaults), given
    )
    return train, held_out, settings


def show(result: dict[str, Any]) -> str:
    document, token = result["_nouns"]
    rows = {
        "data": f"{counted(result['documents'], document)} for training, "
        f"{result['valid_documents']:,} for validation, {result['skipped']:,} skipped",
        "trained": f"{counted(result['steps'], 'step')}, {counted(result['tokens'], token)}, "
        f"{result['seconds']:,.0f} s",
    }
    if result["stage"] is not None:
        rows["trained"] += f", in the stage {result['stage']}"
    if result["loss"] is not None:
        rows["loss"] = f"{result['loss']:.3f} nats a {token}, over the last steps"
    if levels := kl_levels(result, 1, document):
        rows["KL"] = levels
    if result["best_step"] is not None and (result["best_step"] or result["finished"]):
        best = f"{result['valid_loss']:.3f} at step {result['best_step']:,}"
        rows["validation"] = f"{best}, whose weights are the ones that load"
    if not result["saved"]:
        return table(
            {**rows, "not saved": f"stopped early, so {result['run']} keeps its earlier run"}
        )
    unfinished = "" if result["finished"] else " (stopped early: go on with --resume)"
    return table({**rows, "saved in": result["run"] + unfinished})
