"""Decides which of the values in all masks are classes, and which are ignored."""

from collections import Counter
from dataclasses import replace
from typing import Any, cast

import numpy as np

from ....models.errors import InputError, some_of
from ...config import DataConfig
from ..decode.mask_files import GREY, NUMBERS_ADVICE, WHITE, ValueKind
from ..decode.masks import MOST_CLASSES, MaskCoding
from ..unsettled import Choice, Unsettled
from .mask_census import Census, vary_like_numbers

_FEWEST_NUMBERS = 16  # with fewer values, ordered ones are more likely grades, which are classes
_MOST_UNNAMED_COLOURS = 64
_RARE = 0.001  # a share of the pixels. It only shapes refusals, and never chooses a reading


def choose_coding(
    splits: list[list[Census]], data: DataConfig, trained: MaskCoding | None
) -> tuple[MaskCoding, list[str]]:
    """Returns the coding and the class names: from the config, else a trained model, else the training masks."""
    everything = [census for split in splits for census in split]
    if data.mask_values:
        coding = _as_listed(data, everything)
    elif trained is not None:
        coding = trained
    else:
        coding = _as_found(splits[0], everything, data)
    if coding.reading == "numbers":
        coding = _with_palette(coding, everything)
    if len(coding.values) > MOST_CLASSES:
        raise InputError(f"the masks have {len(coding.values):,} values, past the limit of {MOST_CLASSES:,} classes")
    if data.classes and len(data.classes) != len(coding.values):
        raise InputError(f"data.classes has {len(data.classes)} names, for {len(coding.values)} values of the masks")
    return coding, list(data.classes) or [coding.spell(value) for value in coding.values]


def _with_palette(coding: MaskCoding, censuses: list[Census]) -> MaskCoding:
    """Returns the coding with each class's colour. Refuses masks that give a trained model's colours other indices."""
    with_palette = [census for census in censuses if census.found.palette is not None]
    if not with_palette:
        return coding
    if coding.palette is None:
        colours = dict(enumerate(cast(np.ndarray, with_palette[0].found.palette).tolist()))
        for census in with_palette:
            colours |= zip(census.values("numbers"), census.values("colours"), strict=True)
        palette = [colours.get(value, 0) for value in coding.values]
        return replace(coding, palette=palette) if len(set(palette)) == len(palette) else coding
    indices = dict(zip(coding.palette, coding.values, strict=True))
    for census in with_palette:
        for index, colour in zip(census.values("numbers"), census.values("colours"), strict=True):
            if not coding.ignores(index) and indices.get(colour, index) != index:
                listing = ", ".join(f'"#{one:06x}"' for one in coding.palette[:8])
                raise InputError(
                    f"{census.path} gives #{colour:06x} the index {index}, and the training masks gave it "
                    f"{indices[colour]}. Set data.mask_values to the classes' indices here, or to "
                    f"their colours: {listing}."
                )
    return coding


def _value_kind(censuses: list[Census]) -> ValueKind:
    """Returns what counts as a value. Editors renumber palettes, so indices count only if all files agree on them."""
    if any(census.found.numbers is None for census in censuses):
        return "colours"
    with_palette = [census for census in censuses if census.found.palette is not None]
    entries = {
        entry
        for census in with_palette
        for entry in zip(census.values("numbers"), census.values("colours"), strict=True)
    }
    indices = {index for index, _ in entries}
    is_grey = all(colour % GREY == 0 for _, colour in entries)
    if len(indices) < len(entries):
        return "shades" if is_grey else "colours"
    return "shades" if entries and is_grey and len(with_palette) < len(censuses) else "numbers"


def _number(value: int | float | str, reading: ValueKind) -> int:
    """Returns a value from the config as `MaskCoding` holds it."""
    if isinstance(value, str) and reading != "colours":
        raise InputError(f"data.ignore_value is the colour {value}, and the masks hold numbers")
    if isinstance(value, str):
        return int(value[1:], 16)
    if isinstance(value, float):
        raise InputError(f"{value} is no whole number, and so none of the masks' values. {NUMBERS_ADVICE}")
    return value * GREY if reading == "colours" else value


def _ignored_values(data: DataConfig, reading: ValueKind, censuses: list[Census]) -> list[int]:
    """Returns the values that the config ignores. By default they are 255, negative ones and a raster's "no data"."""
    given = data.ignore_value
    if given == "auto" and reading != "colours":
        found = {value for census in censuses for value in census.values(reading)}
        no_data = {census.found.no_data for census in censuses}
        return sorted({WHITE} | {value for value in found if value < 0 or value in no_data})
    if given in ("auto", "none", "rest"):
        return []
    values = given if isinstance(given, list) else [given]
    if reading == "colours" and len(values) == 3 and all(isinstance(value, int) for value in values):
        values = ["#" + "".join(f"{int(part):02x}" for part in values)]
    return [_number(value, reading) for value in values]


def _as_listed(data: DataConfig, censuses: list[Census]) -> MaskCoding:
    """Returns the coding that data.mask_values lists."""
    reading = "colours" if any(isinstance(value, str) for value in data.mask_values) else _value_kind(censuses)
    values = [_number(value, reading) for value in data.mask_values]
    ignored = _ignored_values(data, reading, censuses)
    if data.ignore_value == "auto":
        ignored = [value for value in ignored if value not in values]
    if len({*values, *ignored}) < len(values) + len({*ignored}):
        raise InputError("data.mask_values and data.ignore_value name a value twice")
    return MaskCoding(reading, values, ignored, ignores_rest=data.ignore_value == "rest")


def _as_found(training: list[Census], everything: list[Census], data: DataConfig) -> MaskCoding:
    """Returns the coding whose classes are the values in the training masks, or raises if they allow another."""
    if data.ignore_value == "rest":
        raise InputError("data.ignore_value is rest, which needs the classes' values in data.mask_values")
    reading = _value_kind(everything)
    found = sorted({value for census in training for value in census.values(reading)})
    ignored = _ignored_values(data, reading, everything)
    if not data.classes:
        _refuse_numbers(training, reading, found, ignored)
    if data.ignore_value == "auto" and WHITE in ignored and _is_white_a_class(training, reading, found, data.classes):
        ignored.remove(WHITE)
    coding = MaskCoding(reading, [value for value in found if value not in ignored], ignored)
    values = coding.values
    named = len(data.classes)
    listing = some_of([coding.spell(value) for value in values], 8)
    shares, common = _commonest(training, reading)
    has_stray_shades = not named and _is_smoothed(training, reading, values)
    if has_stray_shades or (reading == "colours" and len(values) > _MOST_UNNAMED_COLOURS):
        problem = f"the masks have {len(values):,} values, as if their edges were smoothed: {shares}."
        raise Unsettled(
            f"{problem} If each is a class, list them all.", [{"mask_values": common, "ignore_value": "rest"}]
        )
    if reading == "colours" and named and not (named == len(values) == 2 and values[0] == 0):
        raise InputError(f"list the colours of data.classes in data.mask_values. The masks have {listing}.")
    if named and named != len(values):
        return replace(coding, values=_indices_for(named, found, ignored))
    if len(values) < 2:
        advice = " If an ignored value is a class, set data.ignore_value=none." if len(found) > len(values) else ""
        only = listing or some_of(list(map(str, found))) or "for no data"
        raise InputError(f"the training masks hold only the value {only}, so there is nothing to learn.{advice}")
    return coding


def _refuse_numbers(censuses: list[Census], reading: ValueKind, found: list[int], ignored: list[int]) -> None:
    """Raises if the masks' values seem to be measurements, such as heights in whole metres."""
    if len(found) < _FEWEST_NUMBERS or not vary_like_numbers(censuses) or _is_smoothed(censuses, reading, found):
        return
    problem = (
        f"the masks hold {len(found):,} values from {found[0]} to {found[-1]}, which vary like measurements. "
        f"{NUMBERS_ADVICE} If they are classes, list them"
    )
    if len(found) > WHITE:
        raise InputError(f"{problem} in data.mask_values.")
    raise Unsettled(f"{problem}.", [{"mask_values": [value for value in found if value not in ignored]}])


def _is_smoothed(censuses: list[Census], reading: ValueKind, values: list[int]) -> bool:
    """Returns whether most values are rare shades below white, as at the edges of masks that were resized."""
    return values[-1:] == [WHITE] and len(values) > 2 * len(_commonest(censuses, reading)[1])


def _indices_for(count: int, found: list[int], ignored: list[int]) -> list[int]:
    """Returns the values of so many named classes, some of which the masks lack. They count from 0 or from 1."""
    free = [value for value in range(count + len(ignored) + 1) if value not in ignored]
    present = [value for value in found if value not in ignored]
    # If the last is absent, the names could start one value earlier or later.
    if present and (free[0] in present if free[count - 1] == count - 1 else present[-1] >= free[count - 1]):
        return free[:count]
    readings = [free[:count], free[1 : count + 1]] if free[0] == 0 else [free[:count]]
    readings = [values for values in readings if {*present} <= {*values}]
    if len(readings) == 1 and free[0] == 0:
        return readings[0]
    raise Unsettled(
        f"data.classes has {count} names, and the masks hold {some_of(list(map(str, present)), 8)}, so it is unclear "
        "which name is whose. An ignored value takes no name.",
        [{"mask_values": values} for values in readings or [free[:count]]],
    )


def _is_white_a_class(censuses: list[Census], reading: ValueKind, found: list[int], names: list[str]) -> bool:
    """Returns whether 255 is a class. Beside indices it is not, and beside 0 alone it is. Otherwise this raises."""
    others = [value for value in found if value != WHITE and value >= 0]
    if len(names) > WHITE or found[-1] > WHITE:
        return True
    if WHITE not in found or not others or any(census.found.no_data == WHITE for census in censuses):
        return False
    if others == [0] and len(names) in (0, 2):
        return True
    choices: list[Choice] = [{"ignore_value": WHITE}, {"ignore_value": "none"}]
    if others == [0, 1] and not any({1, WHITE} <= set(census.values(reading)) for census in censuses):
        one = next(census.path for census in censuses if 1 in census.values(reading))
        white = next(census.path for census in censuses if WHITE in census.values(reading))
        problem = f"{one} holds 1 and {white} holds 255, and no mask has both. If they mean the same, make them alike."
        raise Unsettled(problem, choices)
    has_palette = reading == "numbers" and all(census.found.palette is not None for census in censuses)
    is_gapless = others[0] <= 1 and others[-1] - others[0] == len(others) - 1 and others[-1] < WHITE - 1
    if has_palette or is_gapless or others[-1] < len(names) or len(names) == len(others):
        return False
    if len(names) == len(others) + 1:
        return True
    shares, common = _commonest(censuses, reading)
    problem = f"the masks hold {shares}. Is 255 a class, or to be ignored?"
    if len(common) < len(found):
        problem += " The rare values may come from edges that were smoothed, and can be ignored."
        choices.insert(0, {"mask_values": common, "ignore_value": "rest"})
    raise Unsettled(problem, choices)


def _commonest(censuses: list[Census], reading: ValueKind) -> tuple[str, list[Any]]:
    """Returns the commonest values with their shares as text, and those that a refusal proposes as the classes."""
    pixels: Counter[int] = Counter()
    for census in censuses:
        pixels.update(dict(zip(census.values(reading), census.counts.tolist(), strict=True)))
    spell = MaskCoding(reading, [], []).spell
    shares = [f"{spell(value)} ({count / pixels.total():.1%})" for value, count in pixels.most_common()]
    common = sorted(value for value, count in pixels.items() if count > _RARE * pixels.total())
    return some_of(shares, 8), [spell(value) if reading == "colours" else value for value in common]
