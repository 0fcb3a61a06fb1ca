"""The V1 (uncorrected) and V2 (corrected) files of California's CSMIP."""

import re

from pymc_falsify.graph.contracts import Array
from pymc_falsify.io.blocks import (
    Channel,
    check_peak,
    choose,
    field_width,
    find,
    interval,
    read_block,
    starts,
)
from pymc_falsify.io.records import (
    COUNT,
    NUMBER,
    Record,
    known_units,
    refuse_other_quantities,
    stated_units,
    to_float,
)

_BLOCK = re.compile(
    rf"\s*{COUNT}\s+(?:accelerogram points at\s+(?P<rate>{NUMBER})\s*pts/sec"
    rf"|points of (?P<quantity>\w+) data equally spaced at\s+(?P<dt>{NUMBER})\s*sec)(?P<rest>.*)",
    re.I,
)
_CHANNEL = re.compile(r"\s*chan\s*([0-9]{1,4}):\s*([0-9]{1,3}|[a-z][a-z0-9]*)?", re.I)
_V1_PEAK = rf"units of uncor.*\bmax\s*=\s*({NUMBER})\s*([a-z][^\s,]*)"
_V2_PEAK = rf"peak acceleration\s*=\s*({NUMBER})\s*([a-z]\S*)"
_DEFAULT_WIDTH = 10


def read(lines: list[str], channel: int | str | None) -> Record | None:
    titles = starts(r"^\s*(un)?corrected accelerogram", lines)
    if not titles:
        return None
    blocks = {index: match for index, line in enumerate(lines) if (match := _BLOCK.match(line))}
    if not blocks and not any(map(_CHANNEL.match, lines)):
        return None  # These are columns, under a title that happens to start alike.
    channels: list[Channel] = []
    headers, previous = {}, 0
    for index, block in blocks.items():
        header, previous = lines[previous:index], index
        if (block["quantity"] or "accel").lower().startswith("acc"):
            channels.append(_channel(index, header, len(channels) + 1))
            headers[index] = header
        elif any(map(_CHANNEL.match, header)):
            refuse_other_quantities(f"{block['quantity']} data")
    if not channels or titles[-1] > max(blocks):
        raise ValueError(
            "a channel of this CSMIP file has no evenly spaced acceleration. It is cut short, or "
            "is an old V1 file digitised at uneven times, for which the V2 file will do."
        )
    start = choose(channels, channel).start
    record = _record(lines, start, blocks[start])
    if peak := find(_V1_PEAK if blocks[start]["rate"] else _V2_PEAK, headers[start]):
        check_peak(record, peak[1], known_units(peak[2]))
    if (last := max(blocks)) != start:
        _values(lines, last, blocks[last])  # A file that is cut short is refused whole.
    return record


def _channel(start: int, header: list[str], position: int) -> Channel:
    match = next(filter(None, map(_CHANNEL.match, header)), None)
    if match is None:
        return Channel(start, position, "")
    at_station = re.findall(r"sta chn:\s*([0-9]{1,4})", match.string, re.I)
    return Channel(start, int(match[1]), match[2] or "", tuple(map(int, at_station)))


def _record(lines: list[str], start: int, block: re.Match[str]) -> Record:
    step = to_float(block["rate"] or block["dt"], start + 1)
    after_in = re.search(r"\bin\s+(\S+)", block["rest"], re.I)
    units = stated_units([block["rest"]]) or (known_units(after_in[1]) if after_in else None)
    if units is None:
        raise ValueError(f"line {start + 1} lacks its units. The file may be cut short or edited.")
    return Record(_values(lines, start, block), units, interval(step) if block["rate"] else step)


def _values(lines: list[str], start: int, block: re.Match[str]) -> Array:
    ends = (
        index
        for index in range(start + 1, len(lines))
        if lines[index].lstrip().startswith("/&") or "points of" in lines[index].lower()
    )
    width = field_width(block["rest"]) or _DEFAULT_WIDTH
    return read_block(lines, start + 1, next(ends, len(lines)), int(block["count"]), width)
