"""`ppl-models train`"""

import tomllib
from functools import partial
from pathlib import Path
from typing import Any

import torch
from pydantic import create_model

from ppl_models import processes
from ppl_models.cli.opening import inputs_of, read_by_default, trained_columns
from ppl_models.cli.origins import reopen, start_from
from ppl_models.cli.printing import kl_levels, table
from ppl_models.data.lengths import report_skips
from ppl_models.data.options import Lengths
from ppl_models.data.prepared import part_names
from ppl_models.errors import InputError, counted
from ppl_models.hardware import pick_device, pick_precision
from ppl_models.recipes import recipe_named
from ppl_models.recipes.recipe import Recipe
from ppl_models.runs.fitting import claimed, run_to_resume, train_run, training_options
from ppl_models.runs.run import Run
from ppl_models.runs.store import StoredRun
from ppl_models.seeding import seeded
from ppl_models.train.logs import summarise
from ppl_models.train.options import BUDGETS


def run(given: dict[str, Any]) -> dict[str, Any]:
    inputs = inputs_of(given)
    kind, data, valid_data = given.pop("model"), given.pop("data"), given.pop("valid", None)
    folder = Path(given.pop("out")).expanduser()
    resume, overwrite = given.pop("resume", False), given.pop("overwrite", False)
    origin = StoredRun(given.pop("from")) if "from" in given else None
    recipe = recipe_named(kind)
    settings = _settings(kind, recipe, given)
    if origin is not None and origin.folder.resolve() == folder.resolve():
        raise InputError("--from and --out name one folder. To go on with a run, use --resume.")
    with claimed(folder, resume or overwrite, inputs):
        stored = run_to_resume(folder, resume, overwrite)
        names = recipe.training.model_fields
        training = {name: value for name, value in settings.items() if name in names}
        options = training_options(training, stored, recipe.training)
        device = pick_device(options.device)
        defaults = {}
        if stored is not None:
            settings = stored.settings["reading"] | settings
        elif origin is not None:
            defaults = trained_columns(origin.settings, origin.index["model"]["options"], settings)
        elif options.freeze_model:
            raise InputError("--freeze-model needs a trained model: pass --from RUN.")
        read = partial(_read, recipe, data, valid_data)
        (train, valid), settings = read_by_default(read, defaults, settings)
        report_skips(len(train), () if train else train.skipped)  # before any network is loaded
        with seeded(options.seed, torch.device("cpu")):
            if stored is not None:
                model, guide = reopen(stored, kind, settings)
            elif origin is not None:
                model, guide = start_from(origin, kind, recipe, settings)
            else:
                model, guide = recipe.build(settings, train)
        lengths = Lengths.pick(settings)
        train, valid = (
            None if part is None else model.fitting(part, lengths) for part in (train, valid)
        )
        precision = str(pick_precision(options.precision, device)).removeprefix("torch.")
        others = f", with {processes.count() - 1} more beside it," * (processes.count() > 1)
        print(f"Training {kind} on {device}{others} in {precision}.")
        reading = recipe.reading.pick(settings).model_dump() | lengths.model_dump()
        trained = Run(model, guide, settings=training)
        outcome = train_run(trained, train, valid, folder, stored, reading=reading)
    sizes = {
        name: trained.settings["data"][name] for name in ("documents", "valid_documents", "skipped")
    }
    return {
        **summarise(trained.history),
        **sizes,
        **outcome._asdict(),
        "run": str(folder),
        "model": kind,
    }


def _settings(kind: str, recipe: Recipe, flags: dict[str, Any]) -> dict[str, Any]:
    """Those that were set, by flag or in --config, converted and checked."""
    from_file = {}
    if path := flags.pop("config", None):
        try:
            written = tomllib.loads(Path(path).expanduser().read_text(encoding="utf-8-sig"))
        except (tomllib.TOMLDecodeError, UnicodeError) as error:
            raise InputError(f"{path} is not TOML: {error}") from error
        from_file = {name.replace("-", "_"): value for name, value in written.items()}
    if flags.keys() & set(BUDGETS):
        from_file = {name: value for name, value in from_file.items() if name not in BUDGETS}
    groups: Any = (recipe.training, Lengths, recipe.reading, *recipe.groups)
    given = from_file | flags
    return create_model(kind, __base__=groups).parse(given).model_dump(include=set(given))


def _read(
    recipe: Recipe, data: str, valid: str | None, settings: dict[str, Any]
) -> tuple[Any, Any]:
    """A corpus that was split gives its train part, and its valid part unless --valid is set."""
    part = settings.get("part") or ("train" if part_names(Path(data)) else None)
    if valid is None and part == "train" and "valid" in part_names(Path(data)):
        valid = data
    train = recipe.read(data, settings | {"part": part})
    if valid is None:
        return train, None
    if Path(settings.get("condition") or "").expanduser().is_file():
        raise InputError(
            "--condition names a file, which has no conditions for --valid. Keep the vectors and "
            "conditions of each in one HDF5 file, or leave out --valid."
        )
    return train, recipe.read(
        valid, settings | {"part": "valid" if part_names(Path(valid)) else None}
    )


def show(result: dict[str, Any]) -> str:
    document, token = ("vector", "vector") if result["model"] == "gmvae" else ("document", "token")
    rows = {
        "data": f"{counted(result['documents'], document)} for training, "
        f"{result['valid_documents']:,} for validation, {result['skipped']:,} skipped",
        "trained": f"{counted(result['steps'], 'step')}, {counted(result['tokens'], token)}, "
        f"{result['seconds']:,.0f} s",
    }
    if result["stage"] == "topics":
        rows["trained"] += ", all in the stage without the decoder"
    elif result["stage"] in ("network", "fine-tuning"):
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
