"""`ppl-models rewrite`"""

from typing import Any

from ppl_models.cli.opening import open_run
from ppl_models.cli.printing import numbered
from ppl_models.nets.options import Sampling
from ppl_models.train.options import Training


def run(given: dict[str, Any]) -> dict[str, Any]:
    sampling, seed = Sampling.pick(given).model_dump(), Training.pick(given).seed
    texts = open_run(given).rewrite(
        given["text"],
        given["sentence"],
        n=given["n"],
        title=given.get("title"),
        seed=seed,
        **sampling,
    )
    return {"texts": texts, "seed": seed}


def show(result: dict[str, Any]) -> str:
    return numbered(result["texts"])
