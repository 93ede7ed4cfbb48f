"""Settings for reading a corpus or a matrix, and for choosing among documents."""

import codecs
from typing import Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from ppl_models.settings import Settings

Policy = Literal["low", "medium", "high", "disrupted", "b1", "b2"]
Splitter = Literal["sentencex", "punkt", "lines"]
DEFAULT_SPLITTER: Splitter = "sentencex"


class ReadConfig(Settings):
    text_field: str = Field(
        "text",
        min_length=1,
        description="the column that holds the text, or a list of its sentences",
    )
    title_field: str | None = Field(None, description="the column that holds the title")
    no_header: bool = Field(
        False, description="a table's first row is data, and its columns are numbered from 1"
    )
    whole_lines: bool = Field(
        False, description="each line of a .txt file is one text, even if it looks like a table"
    )
    encoding: str | None = Field(
        None, description="the encoding of a text file that is not Unicode, such as cp1252"
    )
    separator: str | None = Field(
        None, description="the separator of a table's cells, if its header does not show it"
    )
    no_quotes: bool = Field(False, description="quote marks in a table are ordinary text")
    sheet: str | None = Field(
        None, description="a workbook's sheet, if several have the text's column"
    )
    part: Literal["train", "valid", "test", "all"] | None = Field(
        None, description="which part of a corpus that was prepared with --split"
    )

    @property
    def names_a_column(self) -> bool:
        """False for the names that plain texts answer to: the default, and column 1."""
        return self.text_field.strip().casefold() not in ("text", "1")

    @field_validator("text_field", "title_field", mode="before")
    @classmethod
    def _number_as_name(cls, name: object) -> object:
        return str(name) if type(name) is int else name

    @field_validator("encoding")
    @classmethod
    def _known_encoding(cls, name: str | None) -> str | None:
        if name is None:
            return None
        try:
            "a".encode(name)
        except LookupError:
            raise ValueError("Python knows no such text encoding") from None
        return codecs.lookup(name).name

    @field_validator("separator")
    @classmethod
    def _one_character(cls, separator: str | None) -> str | None:
        if separator in ("tab", r"\t"):
            return "\t"
        if separator is not None and (len(separator) != 1 or separator in '"\r\n'):
            raise ValueError('it is one character, or "tab"')
        return separator


class LengthConfig(Settings):
    min_tokens: int | None = Field(None, ge=0, description="skip documents with fewer tokens")
    max_tokens: int | None = Field(None, ge=1, description="skip documents with more tokens")
    split_long: bool = Field(
        False, description="split a document that is over --max-tokens, instead of skipping it"
    )
    skip_long: bool = Field(
        False, description="skip a document that is too long for the model, instead of splitting it"
    )

    @model_validator(mode="before")
    @classmethod
    def _not_splitting_is_skipping(cls, given: dict[str, Any]) -> dict[str, Any]:
        return {"skip_long": True, **given} if given.get("split_long") is False else given

    @model_validator(mode="after")
    def _ordered(self) -> Self:
        if self.max_tokens is not None and (self.min_tokens or 0) > self.max_tokens:
            raise ValueError("min_tokens is above max_tokens, so no document could be kept.")
        return self

    def reason_to_skip(self, tokens: int) -> str | None:
        if self.min_tokens is not None and tokens < self.min_tokens:
            return f"under {self.min_tokens:,} tokens"
        if self.max_tokens is not None and tokens > self.max_tokens:
            return f"over {self.max_tokens:,} tokens"
        return None


class MatrixConfig(Settings):
    dataset: str | None = Field(None, description="the matrix's name, if an HDF5 file has several")
    condition: str | None = Field(
        None, description="a matrix of conditions: its name in that file, or another file"
    )
