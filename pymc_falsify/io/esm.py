"""The Engineering Strong-Motion database and ITACA: `KEY: value` lines, then a sample a line."""

from pymc_falsify.io.blocks import (
    HEADER_LINES,
    Channel,
    check_duration,
    check_peak,
    choose,
    find,
    read_block,
    require,
)
from pymc_falsify.io.records import (
    COUNT,
    NUMBER,
    Record,
    is_number,
    known_units,
    refuse_other_quantities,
)

_DECIMAL = r"([0-9]*\.?[0-9]+(?:e[-+]?[0-9]+)?)"


def read(lines: list[str], channel: int | str | None) -> Record | None:
    if not all(find(key, lines[:HEADER_LINES]) for key in ("^EVENT_NAME:", "^EVENT_DATE_Y+M+D+:")):
        return None
    start = next((i for i, line in enumerate(lines) if is_number(line.strip())), len(lines))
    header = lines[:start]
    refuse_other_quantities(require(r"^DATA_TYPE:(.*)", header, "DATA_TYPE")[1])
    units = known_units(require(r"^UNITS:\s*(\S.*)", header, "UNITS")[1])
    count = int(require(rf"^NDATA:\s*{COUNT}", header, "NDATA")[1])
    dt = float(require(rf"^SAMPLING_INTERVAL_S:\s*{_DECIMAL}", header, "SAMPLING_INTERVAL_S")[1])
    stream = find(r"^STREAM:\s*(\S+)", header)
    choose([Channel(start, 1, stream[1] if stream else "")], channel)
    record = Record(read_block(lines, start, len(lines), count), units, dt)
    if peak := find(rf"^PG[AVD]_([^:]+):\s*({NUMBER})", header):
        check_peak(record, peak[2], known_units(peak[1]))
    if duration := find(rf"^DURATION_S:\s*{_DECIMAL}", header):
        check_duration(record, duration[1])
    return record
