"""The USGS's SMC files: 11 lines of text, 48 integers, 50 reals, comments and the samples."""

from pymc_falsify.io.blocks import Channel, check_peak, choose, find, interval, read_block, starts
from pymc_falsify.io.records import NUMBER, Record, refuse_other_quantities

_TITLE = (
    r"^\s*[0-9] ((un)?corrected accelerogram|velocity|displacement|response spectra"
    r"|fourier amplitude.*|unknown)\s*$"
)
_INTEGERS_AT, _REALS_AT, _COMMENTS_AT = 11, 17, 27
#: Positions among the integers, and among the reals, from 0.
_N_COMMENTS, _N_SAMPLES, _PRECISION = 15, 16, 46
_RATE, _MAXIMUM, _MINIMUM = 1, 29, 31
#: A real that is not known is written as 1.7e38.
_UNKNOWN = 1e38


def read(lines: list[str], channel: int | str | None) -> Record | None:
    if not (titles := starts(_TITLE, lines)):
        return None
    top = titles[0]
    refuse_other_quantities(lines[top])
    if lines[top].split()[0] not in ("1", "2") or "unknown" in lines[top].lower():
        raise ValueError(f"its type, {lines[top].strip()!r}, is not an accelerogram's 1 or 2.")
    integers = read_block(lines, top + _INTEGERS_AT, top + _REALS_AT, 48, 10).astype(int)
    reals = read_block(lines, top + _REALS_AT, top + _COMMENTS_AT, 50, 15)
    if reals[_RATE] > _UNKNOWN:
        raise ValueError("it was digitised at uneven times. Use the corrected file.")
    text = lines[top : top + _INTEGERS_AT]
    component = find(r"component\s*=\s*(\S+)", text)
    start = top + _COMMENTS_AT + max(integers[_N_COMMENTS], 0)
    choose([Channel(start, 1, component[1] if component else "")], channel)
    # Files of higher precision are marked by an 8, and have five wider fields to a row.
    width = 14 if integers[_PRECISION] == 8 else 10
    values = read_block(lines, start, len(lines), integers[_N_SAMPLES], width)
    record = Record(values, "cm/s2", interval(reals[_RATE]))
    if (peak := abs(reals[[_MAXIMUM, _MINIMUM]]).max()) < _UNKNOWN:
        check_peak(record, f"{peak:.4g}", "cm/s2")
    elif printed := find(rf"\bpk(?: acc)?\s*=\s*({NUMBER})", text):
        check_peak(record, printed[1], "cm/s2")
    return record
