"""The types of value that config keys take."""

import re
import unicodedata
from collections.abc import Iterable
from typing import Annotated, Any, Literal, get_args, get_origin

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    TypeAdapter,
    ValidationError,
    ValidationInfo,
    field_validator,
)


class Section(BaseModel):
    """A group of keys, which cannot be changed and refuses any other key."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, frozen=True)

    @field_validator("*", mode="before")
    @classmethod
    def _as_listed_choice(cls, value: Any, info: ValidationInfo) -> Any:
        """Returns the number that a text names, where the key is a `Literal`. YAML's scalars arrive as text."""
        annotation = cls.model_fields[info.field_name or ""].annotation
        if not isinstance(value, str) or get_origin(annotation) is not Literal:
            return value
        return next((choice for choice in get_args(annotation) if str(choice) == value), value)


def as_list(value: Any) -> Any:
    """Returns a list or tuple as it is, None as an empty list, and any other value as a list of one."""
    if value is None:
        return []
    return value if isinstance(value, list | tuple) else [value]


def as_text(value: Any) -> Any:
    """Returns a path or a whole number as text, and any other value as it is."""
    return str(value) if hasattr(value, "__fspath__") or type(value) is int else value


def nfc_normalized(names: list[str]) -> list[str]:
    """Returns the names with their accents composed, as the readers of folders and lists spell them."""
    return [unicodedata.normalize("NFC", name) for name in names]


def one_of(names: Iterable[str]) -> Any:
    """Returns the type of a key that takes one of these names, in upper or lower case."""
    return Annotated[Literal[tuple(names)], AnyCase]


def auto_or(other_type: Any, description: str) -> BeforeValidator:
    """Returns a validator that accepts `auto` or a value of `other_type`.

    It has one message for both, where pydantic would complain only that the value is not `auto`.
    """
    adapter = TypeAdapter(other_type)

    def validate(value: Any) -> Any:
        try:
            return "auto" if _lowercased(value) == "auto" else adapter.validate_python(value)
        except ValidationError:
            raise ValueError(f"should be auto, or {description}") from None

    return BeforeValidator(validate)


def _lowercased(value: Any) -> Any:
    return value.lower() if isinstance(value, str) else value


def _as_whole_number(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("should be a number")
    # YAML's scalars arrive as text, and people write step counts as 1e4 or 10_000.
    has_exponent = isinstance(value, str) and re.fullmatch(r"[\d_]+(\.\d+)?[eE]\+?\d{1,2}", value)
    return float(value) if has_exponent else value


NonNegativeInt = Annotated[int, BeforeValidator(_as_whole_number), Field(ge=0)]
PositiveInt = Annotated[int, BeforeValidator(_as_whole_number), Field(ge=1)]
NonNegativeFloat = Annotated[float, Field(ge=0)]
PositiveFloat = Annotated[float, Field(gt=0)]
Probability = Annotated[float, Field(ge=0, le=1)]
Fraction = Annotated[float, Field(gt=0, lt=1)]
BelowOne = Annotated[float, Field(ge=0, lt=1)]
Text = Annotated[str, BeforeValidator(as_text)]
AnyCase = BeforeValidator(_lowercased)
OneOrMany = BeforeValidator(as_list)
Texts = Annotated[list[Text], OneOrMany]
