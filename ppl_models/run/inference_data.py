"""`Posterior.to_arviz`: the draws, their weights and the model's predictions, as ArviZ's groups."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

_DRAWS = ("chain", "draw")


def inference_data(posterior: Any) -> Any:
    try:
        import arviz
        import xarray
    except ImportError as error:
        raise ImportError("This needs: pip install arviz") from error
    rows = posterior.labels().row.to_numpy()

    def dataset(variables: Mapping[str, Any], **coordinates: Any) -> Any:
        found = xarray.Dataset(variables, {"document": rows, **coordinates}).as_numpy()
        return found.assign_coords({k: range(n) for k, n in found.sizes.items() if k != "document"})

    groups = {"posterior": dataset(_latents(posterior), **_sentences(posterior))}
    if posterior.weights is not None:
        groups["sample_stats"] = dataset(_weights(posterior))
    if posterior.observations is not None and (found := posterior.observations()) is not None:
        observed = {name: _laid_out(name, each) for name, each in found.observed.items()}
        groups["observed_data"] = dataset({k: (dims, e[0]) for k, (dims, e) in observed.items()})
        groups["log_likelihood"] = dataset(
            {k: ((*_DRAWS, "document"), each[None]) for k, each in found.log_likelihood.items()}
        )
        if replicas := {name: _laid_out(name, each) for name, each in found.replicas.items()}:
            groups["posterior_predictive"] = dataset(
                {name: ((*_DRAWS, *dims), each[None]) for name, (dims, each) in replicas.items()}
            )
    # ArviZ 1 has xarray's DataTree in place of its own InferenceData.
    is_old = arviz.__version__.startswith("0.")
    return arviz.InferenceData(**groups) if is_old else xarray.DataTree.from_dict(groups)


def _latents(posterior: Any) -> dict[str, Any]:
    variables = {}
    for site in (*posterior.by_document, *posterior.by_sentence, *posterior.by_corpus):
        rows = ["sentence" if site in posterior.by_sentence else "document"]
        rows = [] if site in posterior.by_corpus else rows
        draws = posterior.joined(site).draws
        own = [f"{site}_dim_{number}" for number in range(draws.dim() - 1 - len(rows))]
        if len(own) == 1 and posterior.by_sentence and site in posterior.levels:
            own = [f"{posterior.levels[site]}_dim"]
        variables[site] = ((*_DRAWS, *rows, *own), draws[None])
    for site in (name for name in posterior.sites if name not in variables):
        dims, draws = _laid_out(site, posterior[site].draws)
        variables[site] = ((*_DRAWS, *dims), draws[None])
    return variables


def _sentences(posterior: Any) -> dict[str, Any]:
    if not posterior.by_sentence:
        return {}
    labels = posterior.labels(posterior.by_sentence[0])
    return {
        f"sentence_{name}": ("sentence", labels[name].to_numpy()) for name in ("row", "position")
    }


def _weights(posterior: Any) -> dict[str, Any]:
    by_draw = {
        "source": [each.sources for each in posterior.weights],
        "log_weight": [each.log_weights[each.sources] for each in posterior.weights],
    }
    table = posterior.piece_diagnostics()
    return {
        **{k: ((*_DRAWS, "document"), torch.stack(each, 1)[None]) for k, each in by_draw.items()},
        **{name: ("document", table[name].to_numpy()) for name in table.columns[1:]},
    }


def _laid_out(name: str, values: Tensor | list[Tensor | None]) -> tuple[list[str], Tensor]:
    """The names of its dimensions after the draws', and one tensor.

    Documents of unequal lengths lie end to end. If they differ in more, their numbers do.
    """
    first = "document"
    if not isinstance(values, Tensor):
        parts = [each for each in values if each is not None]
        if len({each.shape[2:] for each in parts}) > 1 or any(each.dim() < 2 for each in parts):
            parts = [each.reshape(len(each), -1) for each in parts]
        first, values = f"{name}_step", torch.cat(parts, 1) if parts else torch.empty(1, 0)
    return [first, *(f"{name}_dim_{number}" for number in range(values.dim() - 2))], values
