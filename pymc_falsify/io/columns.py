"""Plain columns of numbers, as people and spreadsheets save them."""

import csv
import re

import numpy as np

from pymc_falsify.graph.contracts import Array
from pymc_falsify.io.labels import BRACKETED, column_units, is_time, is_unit, seconds_per_unit
from pymc_falsify.io.records import NUMBER, Record, is_number, to_float

type Row = tuple[int, list[str]]  # a line number and its cells

#: An accelerometer has three axes, so a wider table without times or names may be wrapped rows.
_MAX_UNNAMED_CHANNELS = 3
#: Fewer rows than this say nothing by their pattern.
_ENOUGH_ROWS = 20
_NUMERIC_LINE = re.compile(r"[-+0-9.,;|\s\"'eEdD]*")
_NEARLY_A_NUMBER = re.compile(r"[-+(]?[0-9]*[.,][0-9]\S*|[-+]?(nan|inf\w*)|#?n/?a|#\S+[!?]", re.I)
_NUMBER_AND_WORD = re.compile(rf"(?!dt|npts)[a-z~<>]+\.? ?{NUMBER}|{NUMBER} ?[a-z*?]+", re.I)
_COMMENT = re.compile(r"\s*(#(?![A-Z/0]+[!?]|N/A)|%|!|//)")


def read_columns(lines: list[str], channel: int | str | None) -> Record:
    """One channel, with the time step if there is a time column and the units if it has any."""
    first = next((i for i, line in enumerate(lines) if _is_data(line)), None)
    if first is None:
        raise ValueError(
            "there is no header of a known agency, and no row of numbers alone. "
            "Remove any column of text, and any units from the cells."
        )
    body = [(n, x) for n, x in enumerate(lines[first:], first + 1) if not _COMMENT.match(x)]
    separator, decimal_comma = _dialect([line for _, line in body if _is_data(line)])
    rows = [(n, cells) for n, line in body if any(cells := _cells(line, separator))]
    table, used = _table(rows, decimal_comma)
    if len(used) == 1:
        _check_single_column(lines, rows, table[:, 0])
    names = _names(lines[:first], separator, used, decimal_comma)
    columns = list(zip(names, table.T, strict=True))
    if len(columns) > 1 and _is_counter(*columns[0]):
        del columns[0]
    times = [i for i, (name, _) in enumerate(columns) if is_time(name)]
    if not times and len(columns) > 1:
        times = [i for i, (_, column) in enumerate(columns) if (np.diff(column) > 0).mean() > 0.9]
    dt, t0 = _time_step(*columns.pop(times[0]), rows) if times else (None, 0.0)
    if dt is None and len(columns) > 1:
        _refuse_wrapped_rows(columns)
    name, values = _choose(columns, channel)
    return Record(values, column_units(name, lines[:first], len(used) == 1), dt, t0)


def _check_single_column(lines: list[str], rows: list[Row], values: Array) -> None:
    """With no times to check it by, a lost or extra sample would go unnoticed."""
    first, last = rows[0][0], rows[-1][0]
    # A spreadsheet writes an empty cell of a single column as two quotes.
    for number in range(max(first - 1, 1), last):
        if lines[number - 1].strip() == '""':
            raise ValueError(
                f"line {number} is an empty cell. Fill the gap, or delete it if it is no sample."
            )
    # A word beside the first number must not turn that row into a second header.
    above = [line.strip() for line in lines[max(first - 3, 0) : first - 1]]
    if len(above) == 2 and BRACKETED.search(above[0]) and _NUMBER_AND_WORD.fullmatch(above[1]):
        to_float(above[1], first - 1)
    following = len(values) - 1
    stands_out = following > _ENOUGH_ROWS and values[0] > 10 * np.abs(values[1:]).max()
    counts_them = values[0] == following > 1 or (stands_out and values[0] >= following - 1)
    if counts_them and "".join(rows[0][1]).isdecimal():
        raise ValueError(
            f"line {first} has {values[0]:g}, which looks like a point count ({following} values "
            "follow). Delete it, or write it with a decimal point if it is a sample."
        )


def _refuse_wrapped_rows(columns: list[tuple[str, Array]]) -> None:
    """One series written several values to a row is not several channels."""
    (name, first), last = columns[0], columns[-1][1]
    # If each row goes on from the one above, a row's start is nearer that row's end than its start.
    across, down = np.abs(first[1:] - last[:-1]).mean(), np.abs(np.diff(first)).mean()
    continues = len(first) > _ENOUGH_ROWS and across < 0.8 * down
    if continues or (not name and len(columns) > _MAX_UNNAMED_CHANNELS):
        raise ValueError(
            f"its rows have {len(columns)} values and no time, so they may be one series that is "
            "wrapped. Put each sample on a row, or add a time column if they are channels."
        )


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
        only_units = all(is_unit(cell.strip("()[]")) for cell in cells)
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
    return any(numbers) and below_text and not is_time(cells[0])


def _is_counter(name: str, column: Array) -> bool:
    """Row numbers. Nobody samples a ground motion once a second."""
    unit = re.search(r"[(\[]", name)
    return not (is_time(name) or unit) and bool((np.diff(column) == 1).all())


def _time_step(name: str, column: Array, rows: list[Row]) -> tuple[float, float]:
    times = column * seconds_per_unit(name)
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
        or wanted in (str(number), name.lower(), BRACKETED.sub("", name).strip().lower())
    ]
    if len(chosen) != 1:
        listing = ", ".join(f"{n} {name!r:.30}" for n, (name, _) in enumerate(columns[:20], 1))
        raise ValueError(
            f"the file's channels are {listing.replace(" ''", '')}: choose one with channel=."
        )
    return chosen[0]
