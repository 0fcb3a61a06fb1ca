"""PEER's AT2 files: a few lines of text, the count and time step, and the samples in rows."""

from pymc_falsify.io.blocks import HEADER_LINES, Channel, choose, find, read_block
from pymc_falsify.io.records import (
    COUNT,
    NUMBER,
    Record,
    refuse_other_quantities,
    stated_units,
    to_float,
)

_SIZES = (
    rf"\bNPTS\s*=\s*{COUNT}[\s,;]*DT\s*=\s*(?P<dt>{NUMBER})",
    rf"^\s*{COUNT}[\s,]+(?P<dt>{NUMBER})[\s,]+NPTS[\s,]+DT",
)


def read(lines: list[str], channel: int | str | None) -> Record | None:
    sizes = next(filter(None, (find(pattern, lines[:HEADER_LINES]) for pattern in _SIZES)), None)
    if sizes is None:
        return None
    start = lines.index(sizes.string) + 1
    heading = lines[: start - 1]
    if title := find(r"\w+ time (history|series)", heading):
        refuse_other_quantities(title[0])
    units = stated_units(heading)
    choose([Channel(start, 1, "")], channel)
    # Copies that are passed around with OpenSees's examples close with a marker.
    end = find(r"^\W*end (of )?data\W*$", lines[start:])
    stop = lines.index(end.string, start) if end else len(lines)
    values = read_block(lines, start, stop, int(sizes["count"]))
    return Record(values, units, to_float(sizes["dt"], start))
