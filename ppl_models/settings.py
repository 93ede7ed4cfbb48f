"""The base of every group of settings. The command makes its flags from their fields."""

from collections.abc import Mapping
from difflib import get_close_matches
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from ppl_models.errors import InputError


class Settings(BaseModel):
    """A group of settings, as pydantic fields. The command makes a flag of each.

    Examples:
        >>> class TopicConfig(ppl.Settings):
        ...     topics: int = 20
        >>> settings = ppl.ModelSettings(model=TopicConfig)  # gives the flag --topics
    """

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, defer_build=True)

    @classmethod
    def parse(cls, values: Mapping[str, Any]) -> Self:
        """Check `values`. The first that is wrong or unknown raises an InputError."""
        try:
            return cls.model_validate(dict(values))
        except ValidationError as failure:
            error = failure.errors()[0]
        if not error["loc"]:
            raise InputError(str(error["ctx"]["error"]))
        name = str(error["loc"][0])
        if error["type"] != "extra_forbidden":
            raise InputError(f"{name} cannot be {error['input']!r}. {error['msg']}.")
        close = get_close_matches(name, cls.model_fields, n=1)
        hint = f"Did you mean {close[0]}?" if close else f"It has: {', '.join(cls.model_fields)}."
        raise InputError(f"{name} is not a setting here. {hint}")

    @classmethod
    def of(cls, **arguments: object) -> Self:
        """From a function's arguments. One that is None takes this group's default."""
        return cls.parse(without_none(arguments))

    def changed(self, *names: str) -> list[str]:
        """Those of these settings that this group has, and that are not at their defaults."""
        fields = type(self).model_fields
        return [
            name for name in names if name in fields and getattr(self, name) != fields[name].default
        ]

    @classmethod
    def pick(cls, values: Mapping[str, Any]) -> Self:
        """Like `parse`, from those of `values` that belong to this group."""
        return cls.parse({name: values[name] for name in cls.model_fields if name in values})


class Seeded(Settings):
    seed: int = Field(0, description="the seed of every random draw")


def with_default(group: type[Settings], name: str, value: object) -> Any:
    """The group's field of this name, with another default."""
    about = group.model_fields[name]
    meaning, _, _ = (about.description or "").partition(" (default: ")
    field: Any = Field(value, description=meaning)
    field.metadata = about.metadata
    return field


def without_none(arguments: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in arguments.items() if value is not None}
