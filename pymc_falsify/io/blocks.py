"""What the agencies' formats share: blocks of numbers, checks against a header, and channels."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from decimal import Decimal

import numpy as np

from pymc_falsify.graph.contracts import Array
from pymc_falsify.io.records import UNITS, Record, is_number, to_float

#: A format's first line is looked for this far down, since people add titles above it.
HEADER_LINES = 30
#: Headers may take their peak before the samples are rounded.
_PEAK_TOLERANCE = 0.005
#: Fortran's fields are at least this wide, and numbers that people type seldom are.
_NARROWEST_FIELD = 8


@dataclass(frozen=True)
class Channel:
    """Where a channel starts in its file, and the names by which it can be chosen."""

    start: int
    number: int
    direction: str
    other_numbers: tuple[int, ...] = ()


def find(pattern: str, lines: Sequence[str]) -> re.Match[str] | None:
    """The first match in any of the lines, in either case."""
    return next(filter(None, map(re.compile(pattern, re.I).search, lines)), None)


def require(pattern: str, lines: Sequence[str], what: str) -> re.Match[str]:
    if match := find(pattern, lines):
        return match
    raise ValueError(f"its header lacks {what}. The file may be cut short or edited.")


def starts(pattern: str, lines: Sequence[str]) -> list[int]:
    """The indices of the lines that match, or none unless one is near the top of the file."""
    if not find(pattern, lines[:HEADER_LINES]):
        return []
    search = re.compile(pattern, re.I).search
    return [index for index, line in enumerate(lines) if search(line)]


def read_block(
    lines: list[str], start: int, stop: int, count: int, width: int | None = None
) -> Array:
    """The `count` numbers of `lines[start:stop]`, in Fortran fields of `width` if that is known."""
    numbered = enumerate(lines[start:stop], start + 1)
    rows = [(number, line.rstrip()) for number, line in numbered if line.strip()]
    cells = [(number, _split(row, width)) for number, row in rows]
    if (found := sum(len(row) for _, row in cells)) < count:
        raise _wrong_count(count, found)
    values = [to_float(cell, number) for number, row in cells for cell in row]
    if found > count:
        raise _wrong_count(count, found)
    if len(rows) > 3 and len(lengths := {len(row) for _, row in rows[:-1]}) == 1:
        (length,), per_row = lengths, len(cells[0][1])
        field = math.ceil(length / per_row)
        if per_row > 1 and field >= _NARROWEST_FIELD and (length - len(rows[-1][1])) % field:
            raise ValueError(f"line {rows[-1][0]} ends within a number. The file may be cut short.")
    return np.array(values)


def _wrong_count(count: int, found: int) -> ValueError:
    return ValueError(
        f"the header promises {count} points, but there are {found}. "
        "The file may be cut short or edited."
    )


def _split(line: str, width: int | None) -> list[str]:
    """Any numbers may touch in aligned fields. Otherwise only a negative one may."""
    if width and len(line) % width == 0:
        cells = [line[start : start + width] for start in range(0, len(line), width)]
        if all(is_number(cell.lstrip()) for cell in cells):
            return [cell.lstrip() for cell in cells]
    return re.sub(r"(?<=[0-9.])-(?=[0-9]*\.)", " -", line).split()


def field_width(text: str) -> int | None:
    """The width in a Fortran format such as (8F10.5), (10I8) or (5(1PE14.7))."""
    match = re.search(r"\((?:[0-9]+\(?)?(?:[0-9]P,?[0-9]*)?(?:ES|[IFEGD])([1-9][0-9]?)", text, re.I)
    return int(match[1]) if match else None


def check_peak(record: Record, stated: str, units: str) -> None:
    """Refuse a record whose largest absolute value is not the one that its header prints."""
    assert record.units is not None
    digits = Decimal(stated.lower().replace("d", "e"))
    last_digit = float(f"1e{digits.as_tuple().exponent}")
    peak = np.abs(record.values).max(initial=0) * UNITS[record.units] / UNITS[units]
    if not abs(peak - abs(float(digits))) <= last_digit + _PEAK_TOLERANCE * peak:
        raise ValueError(
            f"the header gives a peak of {stated} {units}, but the samples reach {peak:.6g} "
            f"{units}. The file may be edited, or its units mislabelled."
        )


def check_duration(record: Record, stated: str) -> None:
    """Refuse a time step that contradicts the header's duration, which may be in whole seconds."""
    duration = len(record.values) * (record.dt or 0)
    if not math.isclose(duration, float(stated), rel_tol=0.05, abs_tol=1):
        raise ValueError(
            f"the header gives a duration of {stated} s, but its points and time step make "
            f"{duration:g} s. The file may be edited."
        )


def interval(rate: float) -> float:
    """The time step of a sampling rate in Hz."""
    if not rate > 0:
        raise ValueError(f"its sampling rate is {rate:g} Hz, and must be positive.")
    return 1 / rate


def choose(channels: Sequence[Channel], wanted: int | str | None) -> Channel:
    """An integer is first taken as a channel's number, and a text as its direction."""
    text = _plain(str(wanted))
    by_number = [c for c in channels if wanted == c.number or wanted in c.other_numbers]
    by_direction = [c for c in channels if text == _plain(c.direction)]
    by_numeral = [c for c in channels if text == str(c.number)]
    chosen = channels if wanted is None else by_number or by_direction or by_numeral
    if len(chosen) == 1:
        return chosen[0]
    listing = ", ".join(
        f"{c.number} ({c.direction.lower() if c.direction.isalpha() else c.direction}"
        f"{' deg' * c.direction.isdigit()})"
        for c in channels
    ).replace(" ()", "")
    problem = f"channel={wanted!r} fits {len(chosen) or 'none'} of them"
    raise ValueError(
        f"the file's channels are {listing}: "
        f"{'choose one with channel=' if wanted is None else problem}."
    )


def _plain(direction: str) -> str:
    return re.sub(r"^0+(?=[0-9])|\s*deg\w*$|-", "", direction.strip().lower())
