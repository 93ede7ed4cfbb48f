"""`ppl-models interpolate`"""

from typing import Any

from ppl_models.cli.opening import fields_of, open_run, read_whole
from ppl_models.cli.printing import numbered
from ppl_models.data.config import LengthConfig
from ppl_models.errors import InputError
from ppl_models.run.config import GenerationConfig
from ppl_models.run.documents import filtered_by_length, kept_by
from ppl_models.train.config import TrainConfig


def run(given: dict[str, Any]) -> dict[str, Any]:
    sampling, seed = (
        GenerationConfig.pick(given).model_dump(exclude_unset=True),
        TrainConfig.pick(given).seed,
    )
    ends = [given.get("from"), given.get("to")]
    if "between" in given and ends != [None, None]:
        raise InputError("Give the ends by --between, or by --from and --to.")
    loaded = open_run(given, needs_guide="between" in given or ends != [None, None])
    if "between" in given:
        whole, _ = read_whole([loaded], given["between"], given)
        kept = kept_by(
            loaded.model, filtered_by_length(loaded.model, whole, LengthConfig.pick(given))
        )
        if (count := kept.source_count) != 2:
            raise InputError(f"--between takes two documents, and this has {count:,}.")
        ends = [each for each in whole if each.row in (kept[0].row, kept[-1].row)]
        if len(ends) != 2:
            raise InputError("--between takes whole documents, and this corpus has them in pieces.")
    n = given["n"]
    texts = loaded.interpolate(
        *ends, n=n, title=given.get("title"), fields=fields_of(given), seed=seed, **sampling
    )
    return {"texts": texts, "positions": [step / (n - 1) for step in range(n)], "seed": seed}


def show(result: dict[str, Any]) -> str:
    return numbered(result["texts"], [f"{position:.2f}" for position in result["positions"]])
