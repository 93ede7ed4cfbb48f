"""What a run's JSON files must hold. docs/reference/formats.md describes them."""

import json
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    NonNegativeInt,
    PositiveInt,
    RootModel,
    ValidationError,
    model_validator,
)

from ppl_models.train.state import TrainingState

S = TypeVar("S", bound=BaseModel)

# None of these can lead out of the Hub's cache.
HUB_NAME = r"^\w[\w.-]*(?:/\w[\w.-]*)?$"
COMMIT = "^[0-9a-f]{40}$"
WEIGHTS_FILE = r"^model[\w.-]*\.safetensors$"


class _Part(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False, defer_build=True)


class _Model(_Part):
    kind: str
    custom: bool
    options: dict[str, Any]
    class_name: str = Field("", alias="class")
    arguments: dict[str, Any] | None = None


class _Guide(_Part):
    name: str
    custom: bool
    options: dict[str, Any]


class Versioned(_Part):
    """All that is known of a later format."""

    format: PositiveInt


class Described(Versioned):
    """What run.json has in every format so far, and so before it is migrated."""

    model: _Model
    guide: _Guide | None
    networks: list[str]
    settings: dict[str, Any]
    snapshot: str = Field(pattern="^snapshot-[0-9a-f]{8}$")


class Index(Described):
    """run.json in today's format."""

    state: TrainingState | None

    @model_validator(mode="after")
    def _can_resume(self) -> Self:
        if self.state is None:  # `settings` may then be a script's, and hold anything
            return self
        for path in (["reading"], ["decisions"], ["data", "identity"]):
            found: object = self.settings
            for name in path:
                found = found.get(name) if isinstance(found, dict) else None
            if not isinstance(found, dict):
                raise ValueError(f"with a state, it needs the object settings.{'.'.join(path)}")
        given = self.state.given
        if given is not None and not isinstance(given.get("score", given.get("loss")), float | int):
            raise ValueError("state.given has no score")
        return self


class HubWeight(_Part):
    """Where a network's files on the Hub have a tensor that a run leaves out."""

    file: str
    key: str
    rounded_to: Literal["bfloat16", "float16"] | None = None


class HubNetwork(_Part):
    """A revision of a network on the Hub, with its files' hashes and the weights that it gives."""

    name: str = Field(pattern=HUB_NAME)
    revision: str = Field(pattern=COMMIT)
    sha256: dict[Annotated[str, Field(pattern=WEIGHTS_FILE)], str]
    weights: dict[str, HubWeight]


class HubNetworks(RootModel[list[HubNetwork]]):
    """weights.hub.json and training.hub.json."""

    model_config = ConfigDict(defer_build=True)


class _Record(_Part):
    stage: str
    step: NonNegativeInt
    split: Literal["train", "valid"]
    loss: float = Field(allow_inf_nan=True)


class History(RootModel[list[_Record]]):
    """history.json after `fit`."""

    model_config = ConfigDict(defer_build=True)


class Records(RootModel[list[Any]]):
    """history.json after `Run.save`, to which a script may have given records of its own."""

    model_config = ConfigDict(defer_build=True)


def validated(schema: type[S], content: object, file: str) -> S:
    """Raises a ValueError that names the first wrong place in `file`."""
    try:
        return schema.model_validate_json(json.dumps(content), strict=True)
    except ValidationError as failure:
        error = failure.errors()[0]
    place = ".".join(map(str, error["loc"]))
    if error["type"] == "missing":
        raise ValueError(f"its {file} lacks {place}.")
    reason = error["msg"].removeprefix("Value error, ")
    if not place:
        raise ValueError(f"its {file} is wrong: {reason}.")
    raise ValueError(f"in its {file}, {place} cannot be {error['input']!r:.60}. {reason}.")
