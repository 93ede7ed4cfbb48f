"""Topics as a JSON file. docs/reference/formats.md describes it."""

import json
from pathlib import Path
from typing import Literal

import numpy as np
import pandas as pd
from pydantic import BaseModel, ConfigDict, Field

from ppl_models.analysis.mixture import Mixture, Scale
from ppl_models.analysis.topic_model import TopicModel
from ppl_models.data.files import OutputFile, PathLike
from ppl_models.errors import InputError, first_line
from ppl_models.run.schema import validated

FORMAT = 1
TOPICS_FILE = "topics.json"  # in a folder of the command


class _Part(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False, defer_build=True)


class _Topic(_Part):
    name: str
    share: float
    words: list[str]
    examples: list[int]
    stability: float


class _Scale(_Part):
    centre: list[float]
    spread: list[float]
    typical: list[float]


class _Mixture(_Part):
    shares: list[float]
    means: list[list[float]]
    covariance: list[list[float]]


class _Kind(_Part):
    kind: Literal["ppl-models topics"]
    format: int


class _File(_Kind):
    topics: list[_Topic] = Field(min_length=1)
    run: str
    seed: int
    stop_words: list[str]
    held_out: dict[int, float]
    scale: _Scale
    mixture: _Mixture | None
    means: list[list[float]]
    covariances: list[list[list[float]]]


def write_topics(
    file: OutputFile, model: TopicModel, table: pd.DataFrame, held_out: dict[int, float]
) -> None:
    """The part that a person may read or edit comes first, with a line for each topic."""
    numbers = {
        "run": model.run,
        "seed": model.seed,
        "stop_words": model.stop_words,
        "held_out": held_out,
        "scale": model.scale._asdict(),
        "mixture": model.mixture and model.mixture._asdict(),
        "means": model.means,
        "covariances": model.covariances,
    }
    topics = table[[*_Topic.model_fields]].to_dict("records")
    listed = ",\n  ".join(map(_json, topics))
    rest = ",\n".join(f"{_json(name)}: {_json(value)}" for name, value in numbers.items())
    head = f'"kind": "ppl-models topics", "format": {FORMAT}'
    file.write_text(f'{{{head},\n"topics": [\n  {listed}\n],\n{rest}}}\n')


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False, default=lambda array: array.tolist())


def read_topics(path: PathLike) -> tuple[TopicModel, pd.DataFrame, dict[int, float]]:
    file = Path(path).expanduser()
    file = file / TOPICS_FILE if file.is_dir() else file
    if not file.exists():
        raise InputError(f"{file} does not exist.")
    try:
        content = json.loads(file.read_text(encoding="utf-8-sig"))
        if validated(_Kind, content, "JSON").format > FORMAT:
            raise ValueError("a newer ppl-models wrote it. Upgrade to load it.")
        stored = validated(_File, content, "JSON")
        model = _model_of(stored)
    except (ValueError, RecursionError) as error:
        raise InputError(f"Cannot read {file} as saved topics: {first_line(error)}") from error
    table = pd.DataFrame(map(dict, stored.topics)).rename_axis("topic")
    return model, table[["share", "words", "examples", "stability", "name"]], stored.held_out


def _model_of(stored: _File) -> TopicModel:
    k, size = len(stored.topics), len(stored.scale.centre)

    def shaped(numbers: object, *shape: int) -> np.ndarray:
        if (array := np.array(numbers, dtype=float)).shape[-len(shape) :] != shape:
            raise ValueError(f"its numbers are not those of {k} topics in {size} dimensions.")
        return array

    scale, mixture = Scale(*(shaped(each, size) for _, each in stored.scale)), None
    if own := stored.mixture:
        shares, means = shaped(own.shares, k), shaped(own.means, k, size)
        mixture = Mixture(shares, means, shaped(own.covariance, size, size))
    components = shaped(stored.means, k, size), shaped(stored.covariances, size, size)
    return TopicModel(stored.run, stored.seed, (*stored.stop_words,), scale, mixture, *components)
