"""Read an accelerogram in any of the usual formats."""

import math
import unicodedata
from os import PathLike
from pathlib import Path

from pymc_falsify.io import cosmos, csmip, esm, geonet, knet, peer, smc
from pymc_falsify.io.columns import read_columns
from pymc_falsify.io.records import UNITS, Record, parse_units
from pymc_falsify.simulators.ode import Signal

MAX_BYTES = 100_000_000
MAX_LINE_LENGTH = 5000
#: Each reader returns None for a file of another format. GeoNet's first line is also CSMIP's.
_READERS = (knet.read, esm.read, cosmos.read, smc.read, geonet.read, peer.read, csmip.read)


def read_ground_motion(
    path: str | PathLike[str],
    *,
    channel: int | str | None = None,
    units: str | None = None,
    dt: float | None = None,
) -> Signal:
    """Read a ground acceleration from an agency's file or from plain columns.

    The formats are PEER AT2, CSMIP V1 and V2, COSMOS, USGS SMC, K-NET and KiK-net, ESM and GeoNet.
    The format is told from the contents, and the record is checked against its header. What the
    file does not state must be given, and what it does state must agree with what is given.

    Parameters
    ----------
    path : str or Path
        A text file of at most 100 MB.
    channel : int or str, optional
        Which channel, if there are several: a channel's number or direction (`1`, `"90"`, `"up"`,
        `"H1"`), or a column's name or number, counting from 1 and leaving out time.
    units : {"g", "m/s2", "cm/s2"}, optional
        The units of the numbers in the file.
    dt : float, optional
        The time between samples, in seconds.

    Returns
    -------
    Signal
        The acceleration in m/s².

    Examples
    --------
    >>> motion = pf.read_ground_motion("RSN6_IMPVALL.I_I-ELC180.AT2")  # doctest: +SKIP
    """
    if units is not None and parse_units(str(units)) is None:
        raise ValueError(f"units must be 'g', 'm/s2' or 'cm/s2', not {units!r}.")
    if dt is not None and not 0 < dt < math.inf:
        raise ValueError(f"dt must be a positive number of seconds, not {dt!r}.")
    path = Path(path)
    try:
        lines = _read_lines(path)
        record = next(filter(None, (read(lines, channel) for read in _READERS)), None)
        return _as_signal(record or read_columns(lines, channel), units and parse_units(units), dt)
    except ValueError as error:
        raise ValueError(f"Cannot read {path.name}: {error}") from None


def _read_lines(path: Path) -> list[str]:
    if path.stat().st_size > MAX_BYTES:
        raise ValueError(f"it is larger than {MAX_BYTES // 10**6} MB.")
    text = path.read_text(encoding="utf-8-sig", errors="replace")
    if "\0" in text:
        raise ValueError("it is not plain text. Save it as UTF-8 text or CSV.")
    text = unicodedata.normalize("NFKC", text)
    # Old records end in the end-of-file mark of DOS.
    lines = text.replace("\N{MINUS SIGN}", "-").rstrip("\x1a\n").split("\n")
    for number, line in enumerate(lines, 1):
        if len(line) > MAX_LINE_LENGTH:
            raise ValueError(
                f"line {number} has over {MAX_LINE_LENGTH} characters. Put each sample on a row."
            )
    return lines


def _as_signal(record: Record, units: str | None, dt: float | None) -> Signal:
    if record.dt is not None and not record.dt > 0:
        raise ValueError(f"its time step is {record.dt:g} s, and must be positive.")
    if record.units and units and record.units != units:
        raise ValueError(
            f"it states its units as {record.units}, not {units}. Leave out units=, which "
            "describes the file: the result is always in m/s²."
        )
    if record.dt and dt and not math.isclose(record.dt, dt, rel_tol=1e-3):
        raise ValueError(f"its time step is {record.dt:g} s, not {dt:g}. Leave out dt=.")
    units, dt = units or record.units, dt or record.dt
    if units is None or dt is None:
        absent = {"its units": "units='g', 'm/s2' or 'cm/s2'"} if units is None else {}
        absent |= {"its time step": "dt= in seconds"} if dt is None else {}
        raise ValueError(
            f"it does not state {' or '.join(absent)}. Pass {', and '.join(absent.values())}."
        )
    return Signal(record.values * UNITS[units], dt, record.t0)
