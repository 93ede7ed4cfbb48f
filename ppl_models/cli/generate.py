"""`ppl-models generate`"""

from typing import Any

from ppl_models.cli.printing import numbered
from ppl_models.nets.options import Sampling
from ppl_models.runs.run import load
from ppl_models.train.options import Training


def run(given: dict[str, Any]) -> dict[str, Any]:
    sampling, common = Sampling.pick(given).model_dump(), Training.pick(given)
    loaded = load(given["run"], device=common.device)
    texts = loaded.generate(given["n"], title=given.get("title"), seed=common.seed, **sampling)
    return {"texts": texts, "seed": common.seed}


def show(result: dict[str, Any]) -> str:
    return numbered(result["texts"])
