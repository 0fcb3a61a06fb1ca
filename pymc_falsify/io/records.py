"""What every ground-motion format gives, and the spelling of numbers and units."""

import re
from dataclasses import dataclass

import numpy as np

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
}
NUMBER = r"[-+]?(?:[0-9]+(?:\.[0-9]*)?|\.[0-9]+)(?:[eEdD][-+]?[0-9]+)?"
_NUMBER = re.compile(NUMBER)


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


def counted(values: list[float], expected: str) -> Array:
    if len(values) != int(expected):
        raise ValueError(
            f"the header promises {int(expected)} points, but there are {len(values)}. "
            "The file may be cut short or edited."
        )
    return np.array(values)


def parse_units(text: str) -> str | None:
    """The key in `UNITS` that `text` spells, if any."""
    text = re.sub(r"[\s^*·]", "", text.lower()).rstrip(".").replace("²", "2")
    text = re.sub(r"sec(?:ond)?s?", "s", text)
    text = re.sub(r"(?:/s/s|\.?s-2|_?s2|/s2)$", "/s2", text)
    text = {"gal": "cm/s2", "gals": "cm/s2", "g's": "g"}.get(text, text)
    return text if text in UNITS else None


def stated_units(text: str) -> str | None:
    """Units given in words, as in "in units of G" or "(UNITS: CM/SEC/SEC)"."""
    match = re.search(r"\bunits?\b(?:[\s:=]|of\b|are\b|in\b){1,20}([^\s,;()\"]{1,20})", text, re.I)
    return parse_units(match[1]) if match else None
