"""What every ground-motion format gives, and the spelling of numbers and units."""

import re
from dataclasses import dataclass

from pymc_falsify.graph.contracts import Array

STANDARD_GRAVITY = 9.80665
#: In m/s².
UNITS = {
    "g": STANDARD_GRAVITY,
    "m/s2": 1.0,
    "cm/s2": 0.01,
    "mm/s2": 0.001,
    "in/s2": 0.0254,
    "ft/s2": 0.3048,
    "%g": STANDARD_GRAVITY / 100,
    "mg": STANDARD_GRAVITY / 1000,
    "g/10": STANDARD_GRAVITY / 10,
    "ug": STANDARD_GRAVITY / 1e6,
}
#: In seconds.
TIME_UNITS = {
    spelling: factor
    for factor, spellings in {
        1.0: "s sec secs second seconds",
        1e-3: "ms msec msecs millis millisec millisecond milliseconds",
        1e-6: "us μs usec μsec micros microsec microsecond microseconds",
        1e-9: "nsec nanosecond nanoseconds",
        60.0: "min mins minute minutes",
    }.items()
    for spelling in spellings.split()
}
COUNT = r"(?P<count>[0-9]{1,12})"
NUMBER = r"[-+]?(?:[0-9]+(?:\.[0-9]*)?|\.[0-9]+)(?:[eEdD][-+]?[0-9]+)?"
_NUMBER = re.compile(NUMBER)
#: A power of ten beside a unit, as in "g x 10^-3". Authors disagree about which way it acts.
SCALE = re.compile(
    r"(?<![a-z_])x\s*[0-9]|[×*/]\s*(10|0?\.[0-9])|\b10\s*(\^|\*\*)|\b1e-?[0-9]", re.I
)
_OTHER_UNITS = {
    "velocity": r"([cm]?m|in|ft)/s(ec)?|kine",
    "displacement": r"[cm]?m|inch(es)?|ft",
    "uncalibrated counts": r"(raw |digital )?counts?|cnts?",
    "uncalibrated voltages": r"m?volts?|mv",
}
_OTHER_QUANTITIES = {
    "velocity": r"vel(oc(ity|ities)?)?",
    "displacement": r"disp(l(acements?)?)?",
    "spectrum": r"spectr(um|a)",
    "uncalibrated counts": r"counts",
}


@dataclass(frozen=True)
class Record:
    """One channel as its file states it. None is for what the file does not say."""

    values: Array
    units: str | None
    dt: float | None
    t0: float = 0.0


def is_number(text: str) -> bool:
    return _NUMBER.fullmatch(text) is not None


def to_float(text: str, line: int) -> float:
    """A finite number, with Fortran's D allowed for E."""
    if not is_number(text) or abs(value := float(text.lower().replace("d", "e"))) > 1e300:
        raise ValueError(f"line {line} has {text!r:.40} where a number should be.")
    return value


def parse_units(text: str) -> str | None:
    """The key in `UNITS` that `text` spells, if any."""
    text = re.sub(r"[\s^*·]", "", text.lower()).rstrip(".").replace("²", "2")
    text = re.sub(r"sec(?:ond)?s?", "s", text)
    text = re.sub(r"(?:/s/s|\.?s-2|_?s2|/s2)$", "/s2", text)
    aliases = {"gal": "cm/s2", "gals": "cm/s2", "g's": "g", "μg": "ug", "microg": "ug"}
    text = aliases.get(text, text)
    return text if text in UNITS else None


def refuse_other_units(text: str) -> None:
    """Raise if `text` is a unit of something else than acceleration."""
    for quantity, pattern in _OTHER_UNITS.items():
        if re.fullmatch(pattern, text.strip(" ."), re.I):
            raise not_acceleration(quantity, text)


def refuse_other_quantities(label: str) -> None:
    """Raise if `label` names something else than acceleration."""
    for quantity, pattern in _OTHER_QUANTITIES.items():
        if re.search(rf"(?<![a-z])({pattern})(?![a-z])", label, re.I):
            raise not_acceleration(quantity, label)


def not_acceleration(quantity: str, label: str) -> ValueError:
    kind = f"record of {quantity}" if " " in quantity else f"{quantity} record"
    return ValueError(
        f"{label.strip()!r:.60} marks a {kind}, not an acceleration. "
        "Use the file of calibrated accelerations."
    )


def known_units(text: str) -> str:
    """The key in `UNITS` of a text that is certainly meant as a unit."""
    if units := parse_units(text):
        return units
    refuse_other_units(text)
    raise unknown_units(text)


def unknown_units(text: str) -> ValueError:
    return ValueError(
        f"the unit in {text.strip()!r:.60} is not known. Convert the numbers to g, m/s2 or cm/s2, "
        "and write that unit in its place."
    )


def stated_units(lines: list[str]) -> str | None:
    """Units given in words, as in "in units of G" or "(UNITS: CM/SEC/SEC)"."""
    for line in lines:
        match = re.search(r"\bunits?\b((?:[\s:=(\[\",;|]|of\b|are\b|in\b){1,20})(.*)", line, re.I)
        if not match:
            continue
        phrase = re.split(r"\.\s|\s{3}", match[2])[0]
        words = [w for w in re.split(r"[\s,;|()\[\]\"]+", phrase) if w]
        # A line may give the unit of time first, as in "Units: s and g".
        while words and words[0].lower() in {*TIME_UNITS, "and"}:
            del words[0]
        spellings = (" ".join(words[:count]) for count in (3, 2, 1))
        if units := next(filter(None, map(parse_units, spellings)), None):
            if SCALE.search(phrase):
                raise unknown_units(phrase)
            return units
        # "Unit 3" may be a building, so only a colon or the like announces a unit.
        if words and re.search(r"[:=a-z]", match[1], re.I):
            refuse_other_units(words[0])
            raise unknown_units(phrase)
    return None
