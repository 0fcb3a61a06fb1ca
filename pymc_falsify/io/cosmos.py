"""COSMOS 1.20, in which each block of numbers follows a line that gives its count and format."""

import re

from pymc_falsify.graph.contracts import Array
from pymc_falsify.io.blocks import (
    Channel,
    check_duration,
    check_peak,
    choose,
    field_width,
    find,
    read_block,
    require,
    starts,
)
from pymc_falsify.io.records import (
    COUNT,
    NUMBER,
    Record,
    known_units,
    not_acceleration,
    parse_units,
    refuse_other_quantities,
)

_TITLE = r"\(Format v[0-9.]+ with\s+[0-9]+ text lines"
_SAMPLES = rf"^\s*{COUNT}\s+(?P<quantity>[^,]*)\b(pts|points)\b.*units\s*=\s*(?P<units>[^(,]+)"
_CHANNEL = r"^Sta Chan?:?\s*([0-9]{1,4})\s*:\s*(\w*)"
#: Positions among the integers, and among the reals, from 0.
_QUANTITY, _UNITS = 1, 2
_RAW_STEP_S, _STEP_MS, _PEAK = 33, 61, 63
_QUANTITY_CODES = {2: "velocity", 3: "displacement", 4: "displacement"}
_UNIT_CODES = {
    2: "g",
    4: "cm/s2",
    5: "cm/s",
    6: "cm",
    7: "in/s2",
    10: "gal",
    11: "mg",
    50: "counts",
}


def read(lines: list[str], channel: int | str | None) -> Record | None:
    if not (tops := starts(_TITLE, lines)):
        return None
    stops = dict(zip(tops, [*tops[1:], len(lines)], strict=True))
    # A file may hold each channel's velocity and displacement too.
    accelerations = [top for top in tops if "accel" in lines[top].lower()] or tops[:1]
    channels = []
    for position, top in enumerate(accelerations, 1):
        named = find(_CHANNEL, lines[top : stops[top]])
        channels.append(
            Channel(top, int(named[1]), named[2]) if named else Channel(top, position, "")
        )
    top = choose(channels, channel).start
    record = _record(lines, top, stops[top])
    if top != tops[-1]:
        _samples(lines, tops[-1], len(lines))  # A file that is cut short is refused whole.
    return record


def _record(lines: list[str], top: int, stop: int) -> Record:
    refuse_other_quantities(lines[top].partition("(")[0])
    values, announcement = _samples(lines, top, stop)
    refuse_other_quantities(announcement["quantity"])
    units = known_units(announcement["units"])
    integers, reals = (_header(lines, top, stop, kind) for kind in ("Integer", "Real"))
    if len(integers) <= _UNITS or len(reals) <= _PEAK:
        raise ValueError("its header has too few values to give the units and time step.")
    if quantity := _QUANTITY_CODES.get(int(integers[_QUANTITY])):
        raise not_acceleration(quantity, f"physical parameter {integers[_QUANTITY]:g}")
    if (coded := _UNIT_CODES.get(int(integers[_UNITS]))) and known_units(coded) != units:
        raise ValueError(f"its header gives the units both as {coded} and as {units}.")
    # The recorder's step holds only if processing states no other. Unknown values are negative.
    dt = reals[_STEP_MS] / 1000 if reals[_STEP_MS] > 0 else reals[_RAW_STEP_S]
    record = Record(values, units, float(dt))
    text = lines[top : lines.index(announcement.string, top)]
    unknown = find(rf"unknown/unspecified:\s*{NUMBER}\s*,\s*(-?[0-9]+\.?[0-9]*)", text)
    if reals[_PEAK] != (float(unknown[1]) if unknown else -999):
        check_peak(record, f"{reals[_PEAK]:.6f}".rstrip("0"), units)
    printed = find(rf"^Processed.*\bMax\s*=\s*({NUMBER})\s*(\S+)", text)
    if printed and parse_units(printed[2]):
        check_peak(record, printed[1], known_units(printed[2]))
    if duration := re.search(r"approx\s+([0-9]+)\s*sec", announcement.string, re.I):
        check_duration(record, duration[1])
    return record


def _header(lines: list[str], top: int, stop: int, kind: str) -> Array:
    pattern = rf"^\s*{COUNT}\s+{kind}.header values follow on\s+([0-9]{{1,6}}) lines"
    match = require(pattern, lines[top:stop], f"the {kind.lower()} values")
    start = lines.index(match.string, top) + 1
    return read_block(lines, start, start + int(match[2]), int(match[1]), field_width(match.string))


def _samples(lines: list[str], top: int, stop: int) -> tuple[Array, re.Match[str]]:
    match = require(_SAMPLES, lines[top:stop], "the line that announces the samples")
    start = lines.index(match.string, top) + 1
    if end := find(r"^\s*(/&|end.of.data)", lines[start:stop]):
        stop = lines.index(end.string, start)
    return read_block(lines, start, stop, int(match["count"]), field_width(match.string)), match
