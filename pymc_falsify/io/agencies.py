"""The formats of PEER (AT2) and of California's CSMIP (V1 and V2)."""

import re

from pymc_falsify.io.records import (
    NUMBER,
    Record,
    counted,
    is_number,
    parse_units,
    stated_units,
    to_float,
)

_COUNT = r"(?P<count>[0-9]{1,12})"
_PEER_HEADERS = [
    re.compile(rf"\bNPTS\s*=\s*{_COUNT}[\s,;]*DT\s*=\s*(?P<dt>{NUMBER})", re.I),
    re.compile(rf"^\s*{_COUNT}[\s,]+(?P<dt>{NUMBER})[\s,]+NPTS[\s,]+DT", re.I),
]
_V1_HEADER = re.compile(
    rf"\s*{_COUNT}\s+accelerogram points at\s+(?P<rate>{NUMBER})\s*pts/sec(?P<rest>.*)", re.I
)
_V2_HEADER = re.compile(
    rf"\s*{_COUNT}\s+points of accel data equally spaced at\s+(?P<dt>{NUMBER})\s*sec(?P<rest>.*)",
    re.I,
)
_CHANNEL = re.compile(r"\s*chan\s*([0-9]{1,4}):\s*([0-9]{1,3}|[a-z]+)?", re.I)
_HEADER_LINES = 30


def read_peer(lines: list[str], channel: int | str | None) -> Record | None:
    """None unless this is a PEER file."""
    for index, line in enumerate(lines[:_HEADER_LINES]):
        if match := next(filter(None, (header.search(line) for header in _PEER_HEADERS)), None):
            heading = " ".join(lines[:index])
            if kind := re.search(r"(velocity|displacement) time (history|series)", heading, re.I):
                raise ValueError(f"this is a {kind[1].lower()} record. Use the matching .AT2 file.")
            if channel not in (None, 1):
                raise ValueError(f"a PEER file has one channel, so there is no {channel!r}.")
            values = [
                to_float(cell, number)
                for number, row in enumerate(lines[index + 1 :], index + 2)
                for cell in _split(row)
            ]
            dt = to_float(match["dt"], index + 1)
            return Record(counted(values, match["count"]), stated_units(heading), dt)
    return None


def read_csmip(lines: list[str], channel: int | str | None) -> Record | None:
    """None unless this is a CSMIP file."""
    if not any(re.match(r"\s*(un)?corrected accelerogram", x, re.I) for x in lines[:_HEADER_LINES]):
        return None
    blocks, number, direction, aliases = [], None, "", []
    for index, line in enumerate(lines):
        if match := _CHANNEL.match(line):
            number, direction = int(match[1]), (match[2] or "").lower().lstrip("0") or "0"
            aliases = [int(n) for n in re.findall(r"sta chn:\s*([0-9]{1,4})", line, re.I)]
        elif header := _V1_HEADER.match(line) or _V2_HEADER.match(line):
            blocks.append((number, direction, aliases, index, header))
    if not blocks:
        if not any(map(_CHANNEL.match, lines)):
            return None  # columns under a title that happens to start alike
        raise ValueError(
            "this CSMIP file has no evenly spaced acceleration. It is cut short, or is an old "
            "V1 file digitised at uneven times, for which the V2 file will do."
        )
    wanted = re.sub(r"\s*deg\w*$", "", str(channel).strip().lower())
    by_number = [b for b in blocks if channel == b[0] or channel in b[2]]
    by_direction = [b for b in blocks if (wanted.lstrip("0") or "0") == b[1]]
    chosen = blocks if channel is None else by_number or by_direction
    if not chosen and wanted.isdecimal():
        chosen = [b for b in blocks if str(b[0]) == wanted]
    if len(chosen) != 1:
        listing = ", ".join(f"{b[0]} ({b[1]}{' deg' * b[1].isdigit()})" for b in blocks)
        problem = "choose one with channel=" if channel is None else f"channel={channel!r} fits"
        count = "" if channel is None else f" {len(chosen) or 'none'} of them"
        raise ValueError(f"the file's channels are {listing}: {problem}{count}.")
    return _read_block(lines, *chosen[0][3:])


def _read_block(lines: list[str], start: int, header: re.Match[str]) -> Record:
    rest = header["rest"]
    layout = re.search(r"\([0-9]{1,2}f([1-9][0-9]?)\.[0-9]+\)", rest, re.I)
    values: list[float] = []
    for number, line in enumerate(lines[start + 1 :], start + 2):
        if line.lstrip().startswith("/&") or "points of" in line.lower():
            break
        cells = _split_fixed(line.rstrip(), int(layout[1]) if layout else 10)
        values.extend(to_float(cell, number) for cell in cells)
    if "rate" in header.groupdict():
        rate = to_float(header["rate"], start + 1)
        dt = 1 / rate if rate else 0.0
    else:
        dt = to_float(header["dt"], start + 1)
    after_in = re.search(r"\bin\s+(\S+)", rest, re.I)
    units = stated_units(rest) or (parse_units(after_in[1]) if after_in else None)
    return Record(counted(values, header["count"]), units, dt)


def _split(line: str) -> list[str]:
    """A negative number may touch the one before it."""
    return re.sub(r"(?<=[0-9.])-(?=[0-9]?\.)", " -", line).split()


def _split_fixed(line: str, width: int) -> list[str]:
    """Fields of one width, in which any numbers may touch, unless an editor has moved them."""
    cells = [line[start : start + width].strip() for start in range(0, len(line), width)]
    aligned = len(line) % width == 0 and all("." in cell and is_number(cell) for cell in cells)
    return cells if aligned else _split(line)
