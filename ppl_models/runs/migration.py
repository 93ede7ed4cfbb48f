"""Read the index of a run of an earlier format as one of today's."""

from typing import Any

_FINISHED = (10**9, 1e9)  # steps and seconds: more than any stage asks for
_WRITE_TEXT = ("ht-hvae", "ht-vae", "lm", "optimus", "hvae", "arae")


def from_format_1(index: dict[str, Any], is_trained: bool) -> dict[str, Any]:
    """Such a run split sentences with Punkt, skipped long documents, and finished its stages."""
    model, settings, position = index["model"], dict(index["settings"]), index["position"]
    kind = model["kind"]
    if kind in _WRITE_TEXT:
        model = model | {"options": {**model["options"], "splitter": "punkt"}}
    fills_holes = kind in ("norbert", "seq2seq")
    if (kind in _WRITE_TEXT or fills_holes) and "reading" in settings:
        settings["reading"] = settings["reading"] | {"skip_long": True, "whole_lines": True}
    earlier = ("network", "gmvae") if fills_holes else ("topics",)
    names = (*earlier, "decoder", "fine-tuning", "gmvae") if is_trained else ()
    started = {"started_from": _FINISHED[0] * is_trained}
    new = {
        "model": model,
        "settings": settings,
        "completed": {"stages": dict.fromkeys(names, _FINISHED), **started},
    }
    if position is None:
        return index | new
    position = dict(position)
    step, score = position.pop("best_step"), position.pop("best_score")
    is_current = step == position["steps"]
    return (
        index
        | new
        | {
            "completed_before": {"stages": {}, **started},
            "position": position
            | {"others": dict.fromkeys(earlier[: position["stage"]], _FINISHED)},
            "standing": {
                "trained": score,
                "best": score,
                "best_step": step,
                "best_is_current": is_current,
            },
        }
    )
