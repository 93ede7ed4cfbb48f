"""`ppl-models rewrite`"""

from typing import Any

from ppl_models.cli.opening import fields_of, open_run
from ppl_models.cli.printing import numbered
from ppl_models.run.config import GenerationConfig
from ppl_models.train.config import TrainConfig


def run(given: dict[str, Any]) -> dict[str, Any]:
    sampling, seed = (
        GenerationConfig.pick(given).model_dump(exclude_unset=True),
        TrainConfig.pick(given).seed,
    )
    texts = open_run(given).rewrite(
        given["text"],
        given["sentence"],
        n=given["n"],
        title=given.get("title"),
        fields=fields_of(given),
        seed=seed,
        **sampling,
    )
    return {"texts": texts, "seed": seed}


def show(result: dict[str, Any]) -> str:
    return numbered(result["texts"])
