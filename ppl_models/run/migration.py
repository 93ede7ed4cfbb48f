"""Read the index of a run of an earlier format as one of today's."""

from typing import Any

from ppl_models.train.completed import FINISHED


def from_format_1(index: dict[str, Any], is_trained: bool) -> dict[str, Any]:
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
