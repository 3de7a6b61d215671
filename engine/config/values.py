"""The kinds of value that config keys take."""

import re
import unicodedata
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, TypeAdapter, ValidationError


def _number_not_flag(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("should be a number")
    # YAML's scalars arrive as text, and people write step counts as 1e4 or 10_000.
    is_whole = isinstance(value, str) and re.fullmatch(r"[\d_]+(\.\d+)?[eE]\+?\d{1,2}", value)
    return float(value) if is_whole else value


def as_list(value: Any) -> Any:
    return [] if value is None else value if isinstance(value, list | tuple) else [value]


def as_text(value: Any) -> Any:
    return str(value) if hasattr(value, "__fspath__") or type(value) is int else value


def composed(names: list[str]) -> list[str]:
    """As the readers of folders and lists spell accents."""
    return [unicodedata.normalize("NFC", name) for name in names]


def _lowered(value: Any) -> Any:
    return value.lower() if isinstance(value, str) else value


def auto_or(kind: Any, others: str) -> BeforeValidator:
    """One message for both alternatives, where pydantic would complain only that the value is not auto."""
    adapter = TypeAdapter(kind)

    def validate(value: Any) -> Any:
        try:
            return "auto" if _lowered(value) == "auto" else adapter.validate_python(value)
        except ValidationError:
            raise ValueError(f"should be auto, or {others}") from None

    return BeforeValidator(validate)


Whole = Annotated[int, BeforeValidator(_number_not_flag), Field(ge=0)]
Count = Annotated[int, BeforeValidator(_number_not_flag), Field(ge=1)]
Positive = Annotated[float, Field(gt=0)]
Amount = Annotated[float, Field(ge=0)]
Chance = Annotated[float, Field(ge=0, le=1)]
BelowOne = Annotated[float, Field(ge=0, lt=1)]
Text = Annotated[str, BeforeValidator(as_text)]
Texts = Annotated[list[Text], BeforeValidator(as_list)]
AnyCase = BeforeValidator(_lowered)


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, frozen=True)
