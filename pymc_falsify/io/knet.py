"""Japan's K-NET and KiK-net: labelled header lines, and then the digitiser's counts."""

from pymc_falsify.io.blocks import (
    HEADER_LINES,
    Channel,
    check_peak,
    choose,
    find,
    interval,
    read_block,
    require,
)
from pymc_falsify.io.records import Record, known_units

_DECIMAL = r"([0-9]{1,12}(?:\.[0-9]*)?)"


def read(lines: list[str], channel: int | str | None) -> Record | None:
    header = lines[:HEADER_LINES]
    if not (find(r"^Origin Time\s", header) and find(r"^(Station Code|Scale Factor)\s", header)):
        return None
    start = lines.index(require(r"^Memo\.", header, "the line 'Memo.'").string) + 1
    rate = float(require(rf"^Sampling Freq\(Hz\)\s*{_DECIMAL}", header, "the sampling rate")[1])
    duration = float(require(rf"^Duration Time\(s\)\s*{_DECIMAL}", header, "the duration")[1])
    scale = require(
        rf"^Scale Factor\s*{_DECIMAL}\((.+)\)/(?=[0.]*[1-9]){_DECIMAL}",
        header,
        "the scale factor, so its samples are uncalibrated counts",
    )
    units = known_units(scale[2])
    peak = require(rf"^Max\. Acc\. \((.+)\)\s*{_DECIMAL}", header, "the peak acceleration")
    choose([Channel(start, 1, require(r"^Dir\.\s*(\S*)", header, "the direction")[1])], channel)
    counts = read_block(lines, start, len(lines), round(duration * rate))
    # The counts include the sensor's offset, and the header's peak is taken about their mean.
    offset = counts.mean() if counts.size else 0
    record = Record((counts - offset) * float(scale[1]) / float(scale[3]), units, interval(rate))
    check_peak(record, peak[2], known_units(peak[1]))
    return record
