"""The base of every group of settings. The command makes its flags from their fields."""

from collections.abc import Mapping
from difflib import get_close_matches
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, ValidationError

from ppl_models.errors import InputError


class Settings(BaseModel):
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
    def pick(cls, values: Mapping[str, Any]) -> Self:
        """Like `parse`, from those of `values` that belong to this group."""
        return cls.parse({name: values[name] for name in cls.model_fields if name in values})
