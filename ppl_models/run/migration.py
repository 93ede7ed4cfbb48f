"""Read the index of a run of an earlier format as one of today's."""

from typing import Any

from ppl_models.train.completed import FINISHED


def migrated(index: dict[str, Any], weights: Any, has_history: bool) -> dict[str, Any]:
    """weights: the run's open safetensors file."""
    if index["format"] == 1:
        index = _from_format_1(index, has_history or len(weights.get_tensor("trained_on")) > 0)
    index = _with_kind_of_validation(index)
    completed = index.get("completed")
    if not isinstance(completed, dict) or "documents_seen" in completed:  # 0.2.0 or later wrote it
        return index
    model, settings = index["model"], index["settings"]
    options, training = _earlier_defaults(model["kind"], model["options"], weights)
    return index | {
        "model": model | {"options": _filled(model["options"], options)},
        "settings": _filled(settings, training) if "seed" in settings else settings,  # from `fit`
    }


def _with_kind_of_validation(index: dict[str, Any]) -> dict[str, Any]:
    """Up to 0.2.0 validation held out pieces, and a run that is resumed must keep the same ones."""
    data = index["settings"].get("data")
    if not isinstance(data, dict) or "valid_documents" not in data:
        return index
    return index | {"settings": index["settings"] | {"data": {"by_piece": True} | data}}


def _filled(stored: dict[str, Any], defaults: dict[str, Any]) -> dict[str, Any]:
    return stored | {name: value for name, value in defaults.items() if stored.get(name) is None}


def _from_format_1(index: dict[str, Any], is_trained: bool) -> dict[str, Any]:
    """Such a run split sentences with Punkt, skipped long documents, and finished its stages."""
    model, settings, position = index["model"], dict(index["settings"]), index["position"]
    if "decoder" in model["options"]:
        model = model | {"options": {**model["options"], "splitter": "punkt"}}
    if "reading" in settings:
        settings["reading"] = settings["reading"] | {"skip_long": True, "whole_lines": True}
    started = {"stages": {}, "started_from": FINISHED.steps * is_trained}
    new = {
        "model": model,
        "settings": settings,
        "completed": started | {"all_finished": is_trained},
    }
    if position is None:
        return index | new
    position = dict(position)
    step, score = position.pop("best_step"), position.pop("best_score")
    standing = {"trained": score, "best": score, "best_step": step}
    standing["best_is_current"] = step == position["steps"]
    return index | new | {"completed_before": started, "position": position, "standing": standing}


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
