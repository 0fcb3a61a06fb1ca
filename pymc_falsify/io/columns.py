"""Plain columns of numbers, as people and spreadsheets save them."""

import csv
import re

import numpy as np

from pymc_falsify.graph.contracts import Array
from pymc_falsify.io.records import Record, is_number, parse_units, stated_units, to_float

type Row = tuple[int, list[str]]  # a line number and its cells

_SECONDS = {"s": 1.0, "sec": 1.0, "ms": 1e-3, "msec": 1e-3, "min": 60.0}
_BRACKETED = re.compile(r"[(\[]([^()\[\]]*)[)\]]")
_NUMERIC_LINE = re.compile(r"[-+0-9.,;|\s\"'eEdD]*")
_NEARLY_A_NUMBER = re.compile(r"[-+(]?[0-9]*[.,][0-9]\S*|[-+]?(nan|inf\w*)|#?n/?a|#\S+[!?]", re.I)
_COMMENT = re.compile(r"\s*(#(?![A-Z/0]+[!?]|N/A)|%|!|//)")


def read_columns(lines: list[str], channel: int | str | None) -> Record:
    """One channel, with the time step if there is a time column and the units if it has any."""
    first = next((i for i, line in enumerate(lines) if _is_data(line)), None)
    if first is None:
        raise ValueError(
            "there is no PEER or CSMIP header, and no row of numbers alone. "
            "Remove any column of text, and any units from the cells."
        )
    body = [(n, x) for n, x in enumerate(lines[first:], first + 1) if not _COMMENT.match(x)]
    separator, decimal_comma = _dialect([line for _, line in body if _is_data(line)])
    rows = [(n, cells) for n, line in body if any(cells := _cells(line, separator))]
    table, used = _table(rows, decimal_comma)
    # A spreadsheet writes an empty cell of a single column so. Above the data it may be spacing.
    if len(used) == 1 and '""' in lines[first : rows[-1][0]]:
        raise ValueError(f"line {lines.index('""', first) + 1} is an empty cell. Fill the gap.")
    names = _names(lines[:first], separator, used, decimal_comma)
    columns = list(zip(names, table.T, strict=True))
    if len(columns) > 1 and _is_counter(*columns[0]):
        del columns[0]
    times = [i for i, (name, _) in enumerate(columns) if _is_time(name)]
    if not times and len(columns) > 1:
        times = [i for i, (_, column) in enumerate(columns) if (np.diff(column) > 0).mean() > 0.9]
    dt, t0 = _time_step(*columns.pop(times[0]), rows) if times else (None, 0.0)
    name, values = _choose(columns, channel)
    return Record(values, _units(name) or stated_units(" ".join(lines[:first])), dt, t0)


def _is_data(line: str) -> bool:
    return bool(_NUMERIC_LINE.fullmatch(line) and re.search("[0-9]", line))


def _dialect(lines: list[str]) -> tuple[str | None, bool]:
    """The separator, None being any white space, and whether a comma is the decimal mark."""
    text = "\n".join(lines)
    commas_only = "," in text and "." not in text
    for separator in ";|":
        if separator in text:
            return separator, commas_only
    if re.search(r'"[-+0-9]+,[0-9]', text):
        return ("," if re.search(r'",|,"', text) else None), commas_only
    # No list of integers has a -0, or a 0 before another digit.
    if commas_only and re.search(r",0[0-9]|-0,", text) and not re.search(r",\S*,|,\s", text):
        return None, True
    return ("," if "," in text else None), False


def _cells(line: str, separator: str | None) -> list[str]:
    if separator is None:
        return [cell.strip("\"'") for cell in line.split()]
    try:
        cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
    except csv.Error:
        cells = [line]
    return [cell.strip().strip("'") for cell in cells]


def _table(rows: list[Row], decimal_comma: bool) -> tuple[Array, list[int]]:
    """The numbers, and where their columns are. Columns that are empty throughout are dropped."""
    if len(rows) < 2:
        raise ValueError("a record needs at least two rows of numbers.")
    used = [index for index, cell in enumerate(rows[0][1]) if cell]
    table = np.empty((len(rows), len(used)))
    for row, (number, cells) in zip(table, rows, strict=True):
        filled = [cell.replace(",", ".") if decimal_comma else cell for cell in cells if cell]
        values = [to_float(cell, number) for cell in filled]
        if [index for index, cell in enumerate(cells) if cell] != used:
            raise ValueError(
                f"line {number} has {len(values)} value(s), which do not line up with the "
                f"{len(used)} of line {rows[0][0]}. Each row must hold one sample, with no gaps."
            )
        row[:] = values
    return table, used


def _names(
    heading: list[str], separator: str | None, used: list[int], decimal_comma: bool
) -> list[str]:
    """Each column's header, joined with a row of units below it."""
    names = [""] * len(used)
    filled = [(n, line) for n, line in enumerate(heading, 1) if re.search(r"\w", line)]
    for number, line in reversed(filled[-2:]):
        cells = _header_cells(
            _COMMENT.sub("", line, 1) if _COMMENT.match(line) else line, separator, used
        )
        if cells is None:
            break
        if not _COMMENT.match(line) and _is_damaged_row(cells, number > filled[0][0]):
            for cell in cells:
                to_float(cell.replace(",", ".") if decimal_comma else cell, number)
        only_units = all(_is_unit(cell.strip("()[]")) for cell in cells)
        if only_units and not any(names):
            names = [f"({cell.strip('()[]')})" for cell in cells]
        else:
            return [f"{cell} {name}".strip() for cell, name in zip(cells, names, strict=True)]
    return names


def _header_cells(line: str, separator: str | None, used: list[int]) -> list[str] | None:
    if len(used) == 1 and separator is None:
        return [line.strip().strip('"')]
    if separator is not None and len(cells := _cells(line, separator)) > used[-1]:
        return [cells[index] for index in used]
    # Names may hold single spaces, as in "time (s)".
    for gap in (r"\t", r"\s\s", r"\s(?![\s(\[])"):
        cells = [cell.strip(' \t"') for cell in re.split(gap, line) if cell.strip()]
        if len(cells) == len(used):
            return cells
    return None


def _is_damaged_row(cells: list[str], below_text: bool) -> bool:
    """A first row with a typo or a gap in it, which must not pass for a header."""
    numbers = [is_number(cell.replace(",", ".")) for cell in cells]
    if all(n or _NEARLY_A_NUMBER.fullmatch(cell) for n, cell in zip(numbers, cells, strict=True)):
        return True
    # "El Centro, 1940" is a title and "time, 90, 360" is a header.
    return any(numbers) and below_text and not _is_time(cells[0])


def _is_unit(text: str) -> bool:
    return text.lower() in _SECONDS or parse_units(text) is not None


def _is_time(name: str) -> bool:
    return bool(re.match(r"(t|time|sec|secs|seconds)(?![a-z0-9])(?! (history|series))", name, re.I))


def _is_counter(name: str, column: Array) -> bool:
    """Row numbers. Nobody samples a ground motion once a second."""
    unit = re.search(r"[(\[]", name)
    return not (_is_time(name) or unit) and bool((np.diff(column) == 1).all())


def _time_step(name: str, column: Array, rows: list[Row]) -> tuple[float, float]:
    factors = [_SECONDS[word] for word in re.findall("[a-z]+", name.lower()) if word in _SECONDS]
    times = column * (factors[0] if factors else 1)
    dt = (times[-1] - times[0]) / (len(times) - 1)
    # Printed times are rounded, but a lost or repeated row is off by half a step or more.
    if not dt > 0 or np.abs(times - np.linspace(times[0], times[-1], len(times))).max() > dt / 5:
        steps = np.diff(times)
        worst = np.abs(steps - np.median(steps)).argmax() + 1
        raise ValueError(
            f"times must rise in even steps, but line {rows[worst][0]} has {column[worst]:g} after "
            f"{column[worst - 1]:g}. Resample the record."
        )
    return float(f"{dt:.12g}"), times[0]


def _choose(columns: list[tuple[str, Array]], channel: int | str | None) -> tuple[str, Array]:
    if not columns:
        raise ValueError("there is a column of times, but none of accelerations.")
    wanted = str(channel).strip().lower()
    chosen = [
        (name, values)
        for number, (name, values) in enumerate(columns, 1)
        if channel is None
        or wanted in (str(number), name.lower(), _BRACKETED.sub("", name).strip().lower())
    ]
    if len(chosen) != 1:
        listing = ", ".join(f"{n} {name!r:.30}" for n, (name, _) in enumerate(columns[:20], 1))
        raise ValueError(
            f"the file's channels are {listing.replace(" ''", '')}: choose one with channel=."
        )
    return chosen[0]


def _units(name: str) -> str | None:
    """From "acc (g)", "acc [m/s^2]", "acc in g" or "acc_g", but not from "PGA (g) 0.35"."""
    bracketed = [match[1] for match in _BRACKETED.finditer(name) if match.end() == len(name)]
    if bracketed and re.fullmatch(r"[cm]?m(/s|/sec)?", bracketed[0].strip(), re.I):
        raise ValueError(f"the column {name!r:.40} is not an acceleration.")
    suffix = re.match(r"[a-z]+(?:_|,? in |, ?| / ?| )(.*)", name, re.I)
    candidates = [*bracketed, name, *(suffix.groups() if suffix else ())]
    return next(filter(None, map(parse_units, candidates)), None)
