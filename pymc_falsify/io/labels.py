"""What the header of a plain column says of its quantity and unit."""

import re

from pymc_falsify.io.records import (
    SCALE,
    TIME_UNITS,
    known_units,
    parse_units,
    refuse_other_quantities,
    refuse_other_units,
    stated_units,
    unknown_units,
)

BRACKETED = re.compile(r"[(\[]([^()\[\]]*)[)\]]")
_TIME_WORDS = {"t", "time", "in", "elapsed", "stamp", "step", "relative"}
_DIRECTION = re.compile(
    r"[nsewudxyzh][-nsewd0-9]{0,3}|[0-9]{1,4}( ?deg\w*| ?°)?|up|(north|south|east|west|-)+"
    r"|vertical|horizontal",
    re.I,
)
_TITLE_OF_QUANTITY = re.compile(
    r"\w+ time[- ](history|series)|^\W*(ground )?(velocity|displacement)\b"
    r"|^\W*(data.)?(type|quantity)\W+\w+",
    re.I,
)


def is_unit(text: str) -> bool:
    return text.lower() in TIME_UNITS or parse_units(text) is not None


def is_time(name: str) -> bool:
    return bool(re.match(r"(t|time|sec|secs|seconds)(?![a-z0-9])(?! (history|series))", name, re.I))


def seconds_per_unit(name: str) -> float:
    """The unit of a time column, which is the second unless its header says otherwise."""
    words = re.findall(r"[^\W\d_]+", name.lower())
    factors = [TIME_UNITS[word] for word in words if word in TIME_UNITS]
    states_unit = BRACKETED.search(name) or (is_time(name) and set(words) - _TIME_WORDS)
    scaled = SCALE.search(name) or re.search(r"[(\[][^)\]]*[0-9]", name)
    if scaled or (states_unit and not factors):
        raise ValueError(
            f"the unit of time in {name!r:.40} is not known. Give the times in s, ms or us, and "
            "name the column as in 'time (ms)'."
        )
    return factors[0] if factors else 1.0


def column_units(name: str, heading: list[str], may_be_title: bool) -> str | None:
    """The units that a column's name or the lines above it state. Other quantities are refused."""
    is_acceleration = re.search(r"(?<![a-z])acc|^a(?![a-z])", name, re.I)
    if not is_acceleration:
        refuse_other_quantities(name)
    units = _units_in_name(name, may_be_title and not is_acceleration)
    if not (is_acceleration and units):
        for title in filter(None, map(_TITLE_OF_QUANTITY.search, heading)):
            if "acc" not in title.string.lower():
                refuse_other_quantities(title[0])
    return units or stated_units(heading)


def _units_in_name(name: str, may_be_title: bool) -> str | None:
    """From "acc (g)", "acc [m/s^2]", "acc in g" or "acc_g", but not from "PGA (g) 0.35"."""
    bracketed = [match[1] for match in BRACKETED.finditer(name) if match.end() == len(name)]
    suffix = re.match(r"[a-z]+(?:_|,? in |, ?| / ?| )(.*)", name, re.I)
    candidates = [*bracketed, name, *(suffix.groups() if suffix else ())]
    units = next(filter(None, map(parse_units, candidates)), None)
    # The only scaled unit that is known is "g/10".
    if units != "g/10" and SCALE.search(name) and (units or not may_be_title):
        raise unknown_units(name)
    if units:
        return units
    for candidate in candidates:
        refuse_other_units(candidate)
    for text in bracketed:
        looks_like_unit = re.search(r"/s|\bg(al)?\b", text, re.I) and "pga" not in name.lower()
        if (looks_like_unit or not may_be_title) and not _DIRECTION.fullmatch(text.strip()):
            return stated_units([text]) or known_units(text)
    return None
