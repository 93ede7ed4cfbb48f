"""The settings of `train` for a model: its own groups, and those that choose a guide."""

import tomllib
from pathlib import Path
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, create_model

from ppl_models.data.config import LengthConfig, ReadConfig
from ppl_models.errors import InputError
from ppl_models.settings import Settings, with_default
from ppl_models.train.config import BUDGETS


def _as_table(given: object) -> object:
    return tomllib.loads(f"table = {{{given}}}")["table"] if isinstance(given, str) else given


Table = Annotated[dict[str, Any] | None, BeforeValidator(_as_table)]


class ModelArguments(Settings):
    model_options: Table = Field(
        None,
        description="further arguments for the model's constructor, in TOML, such as 'topics = 20'",
    )


class GuideChoice(Settings):
    guide: str | None = Field(None, description="an installed guide's name, or FILE.py:Class")
    guide_options: Table = Field(
        None, description="arguments for the guide, in TOML, such as 'rank = 4, encoder = \"bag\"'"
    )


def training_groups(model_class: Any) -> dict[str, list[type[Settings]]]:
    """By the title that they have in the help."""
    from ppl_models.run.config import settings_of

    own = settings_of(model_class)
    default = with_default(GuideChoice, "guide", own.default_guide)
    choice = create_model("GuideChoice", __base__=GuideChoice, guide=(str | None, default))
    return {
        "model": [own.model, ModelArguments],
        "guide": [] if own.default_guide == "" else [choice, own.guide],
        "training": [own.training],
        "reading DATA": [own.reading, LengthConfig] if own.reading is ReadConfig else [own.reading],
    }


def training_settings(kind: str, model_class: Any, flags: dict[str, Any]) -> dict[str, Any]:
    """Those that were set, by flag or in --config, converted and checked."""
    from_file = {}
    if path := flags.pop("config", None):
        try:
            written = tomllib.loads(Path(path).expanduser().read_text(encoding="utf-8-sig"))
        except (tomllib.TOMLDecodeError, UnicodeError) as error:
            raise InputError(f"{path} is not TOML: {error}") from error
        from_file = {name.replace("-", "_"): value for name, value in written.items()}
    if flags.keys() & set(BUDGETS):
        from_file = {name: value for name, value in from_file.items() if name not in BUDGETS}
    sections = training_groups(model_class).values()
    groups: Any = tuple(each for section in sections for each in section if each.model_fields)
    given = from_file | flags
    return create_model(kind, __base__=groups).parse(given).model_dump(include=set(given))
