"""New Zealand's GeoNet V1A and V2A: per channel, 16 lines of text, 10 of numbers, the samples."""

import math

from pymc_falsify.io.blocks import (
    Channel,
    check_duration,
    check_peak,
    choose,
    find,
    read_block,
    require,
    starts,
)
from pymc_falsify.io.records import COUNT, NUMBER, Record, known_units, refuse_other_quantities

_DECIMAL = r"([0-9]*\.?[0-9]+)"
_SIZE = rf"^Number of points\s+{COUNT}\s+Duration\s+{_DECIMAL}"
#: Lines from the top of a channel.
_SIZE_AT, _NUMBERS_AT, _SAMPLES_AT = 9, 16, 26
#: Positions in the header's 100 numbers. Velocity and displacement follow the acceleration.
_COUNTS, _TIME_STEP = slice(33, 36), 65
_PER_ROW, _WIDTH = 10, 8


def read(lines: list[str], channel: int | str | None) -> Record | None:
    tops = [index - _SIZE_AT for index in starts(_SIZE, lines) if index >= _SIZE_AT]
    if not tops:
        return None
    channels = [
        Channel(top, number, require(r"^Component\s+(\S+)", _text(lines, top), "the component")[1])
        for number, top in enumerate(tops, 1)
    ]
    top = choose(channels, channel).start
    record = _record(lines, top, dict(zip(tops, [*tops[1:], len(lines)], strict=True))[top])
    if top != tops[-1]:
        _record(lines, tops[-1], len(lines))  # A file that is cut short is refused whole.
    return record


def _text(lines: list[str], top: int) -> list[str]:
    return lines[top : top + _NUMBERS_AT]


def _record(lines: list[str], top: int, stop: int) -> Record:
    text = _text(lines, top)
    refuse_other_quantities(text[0])
    size = require(_SIZE, text, "the number of points")
    peak = require(rf"^Acceleration:\s*peak\s*({NUMBER})\s*(\S+)", text, "the peak acceleration")
    start = top + _SAMPLES_AT
    numbers = read_block(lines, top + _NUMBERS_AT, start, 100, _WIDTH)
    count, others = int(size["count"]), int(numbers[_COUNTS][1:].sum())
    end = min(start + math.ceil(count / _PER_ROW), stop)
    values = read_block(lines, start, end, count, _WIDTH)
    read_block(lines, end, stop, others, _WIDTH)
    units = "mm/s2"
    if scale := find(rf"in units of\s+{_DECIMAL}\s*(\S+)", text):
        values, units = values * float(scale[1]), known_units(scale[2])
    record = Record(values, units, float(numbers[_TIME_STEP]))
    check_peak(record, peak[1], known_units(peak[2]))
    check_duration(record, size[2])
    return record
