"""Read the index of a run of an earlier format as one of today's. Its files are never changed."""

from typing import Any

Json = dict[str, Any]

_LAST_STAGES = ("decoder", "guide", "fine-tuning")  # of the models that have several
_PLAN_IN_INPUTS = "model.decoder.planning.to_input.weight"
_TRIAL_STEPS, _TRIAL_DOCUMENTS = 20, 64  # with no more, format 2 counted a model as new


def migrated(index: Json, weights: Any, history: list[Any]) -> Json:
    """weights: the run's open safetensors file."""
    if index["format"] == 1:
        index = _from_format_1(index)
    if index["format"] == 2:
        index = _from_format_2(_with_earlier_defaults(index, weights), history)
    return _with_the_plans_entry(index, weights)


def _with_the_plans_entry(index: Json, weights: Any) -> Json:
    """HT-HVAE's plan always entered the decoder's inputs, before there was an option for that."""
    model = index["model"]
    if "local_dim" in model["options"] and _PLAN_IN_INPUTS in weights.keys():  # noqa: SIM118
        model = model | {"options": _filled(model["options"], {"plan_enters": "everywhere"})}
    return index | {"model": model}


def _from_format_1(index: Json) -> Json:
    """Such a run split sentences with Punkt, and skipped long documents."""
    model, settings, position = index["model"], dict(index["settings"]), index["position"]
    if "decoder" in model["options"]:
        model = model | {"options": {**model["options"], "splitter": "punkt"}}
    if "reading" in settings:
        settings["reading"] = settings["reading"] | {"skip_long": True, "whole_lines": True}
    new = {"format": 2, "model": model, "settings": settings, "completed": {}}
    if position is None:
        return index | new
    standing = {"best": position["best_score"]}
    return index | new | {"completed_before": {"stages": {}}, "standing": standing}


def _from_format_2(index: Json, history: list[Any]) -> Json:
    """It had several records of its progress, and of the model's earlier trainings."""
    position = index["position"]
    records = ("position", "standing", "completed", "completed_before")
    index, old = {key: each for key, each in index.items() if key not in records}, index
    if position is None:
        return index | {"format": 3, "state": None}
    stages = dict.fromkeys([*(record["stage"] for record in history), *_LAST_STAGES])
    state = {
        "stage": position["stage"],
        "step": position["steps"],
        "seconds": position["seconds"],
        "stage_began": position["stage_began"],
        "given": old["standing"].get("given"),
        "best": old["standing"]["best"],
        "validation_batches": dict.fromkeys(stages, 2**31),  # it validated on all of them
    }
    settings = index["settings"] | {
        "data": _with_whole_identity(index["model"]["kind"], index["settings"]["data"]),
        "decisions": {"by_piece": True, "is_new": _was_new(old["completed_before"])},
    }
    has_one_stage = position["stage"] == 0 and history and history[-1]["stage"] in _LAST_STAGES
    if has_one_stage and "topic_steps" in settings and not settings.get("freeze_model"):
        settings["topic_steps"] = 0
    return index | {"format": 3, "state": state, "settings": settings}


def _was_new(before: Json) -> bool:
    if before["stages"] or before.get("all_finished"):
        done = [before["stages"][name][0] for name in _LAST_STAGES if name in before["stages"]]
        return not before.get("all_finished") and sum(done) < _TRIAL_STEPS
    return before.get("documents_seen", 0) <= _TRIAL_DOCUMENTS


def _with_whole_identity(kind: str, data: Json) -> Json:
    """A GMVAE had a fingerprint of a few of its vectors. Format 2 had one of them all as well."""
    if kind != "gmvae":
        return data
    old = data["identity"]
    identity = {name.removeprefix("whole "): old[name] for name in old if name.startswith("whole ")}
    count = int(old["training"].partition(" ")[0].replace(",", ""))
    return data | {"identity": {"size of the training": count, **identity}}


def _with_earlier_defaults(index: Json, weights: Any) -> Json:
    if "documents_seen" in index["completed"]:  # 0.2.0 wrote it
        return index
    model, settings = index["model"], index["settings"]
    options, training = _earlier_defaults(model["kind"], model["options"], weights)
    return index | {
        "model": model | {"options": _filled(model["options"], options)},
        "settings": _filled(settings, training) if "seed" in settings else settings,  # from `fit`
    }


def _filled(stored: Json, defaults: Json) -> Json:
    return stored | {name: value for name, value in defaults.items() if stored.get(name) is None}


def _earlier_defaults(
    kind: str, stored: dict[str, Any], weights: Any
) -> tuple[dict[str, Any], dict[str, Any]]:
    """The model's options and the settings of training that it had without saying so."""
    options: dict[str, Any] = {}
    training: dict[str, Any] = {}
    if kind in ("ht-hvae", "ht-vae", "optimus") and stored["preset"] == "paper":
        training["topic_steps"] = 0
    if kind in ("optimus", "hvae"):
        training["kl_delay"] = 0.0
    if kind == "hvae":
        training["free_bits_per_token"] = 0.0
    if kind in ("hvae", "arae"):
        options |= {"common_tokens": 0, "shortcut": False}
    if kind == "seq2seq":
        options["aligned"] = False
    if kind == "norbert":
        options["replaces"] = "residual" if isinstance(stored["layer"], int) else "feed-forward"
    if kind in ("norbert", "seq2seq") and stored["layer"] not in ("none", "code"):
        bias = weights.get_tensor("model.layer.guide.z_encoder.last.bias")  # z's loc and scale
        options["z_dim"] = len(bias) // 2
    return options, training
