import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from locations import shared

import pymc_falsify as pf

G = 9.80665
RECORDS = [
    ("elcentro_3p417_ms2.txt", {"units": "m/s2", "dt": 0.02}, 2689, 0.02, 3.417, 2.14),
    ("elcentro_NS.dat", {"units": "g"}, 5375, 0.01, 0.348737 * G, 2.12),
    ("elcentro_chopra.csv", {}, 1560, 0.02, -0.31882 * G, 2.04),
    ("IELC180.AT2", {}, 4000, 0.01, -0.31288 * G, 2.15),
    ("RSN6_IMPVALL.I_I-ELC180-hor1.AT2", {}, 5372, 0.01, -0.28080 * G, 2.18),
    ("CITOW2.RAW", {"channel": 1}, 35562, 0.01, 0.437307 * G, 33.78),
    ("ce01336_CHAN15.V2", {}, 5690, 0.01, -3.0502, 4.06),
    ("ce58658_chan001.v2", {}, 13000, 0.005, 0.17433102, 20.27),
]
RESAVED = {
    "as published": lambda text: text,
    "Windows": lambda text: text.replace("\n", "\r\n"),
    "byte-order mark": lambda text: "\ufeff" + text,
    "trailing lines": lambda text: text + "\n\n  \n",
    "title": lambda text: "1940 El Centro, N-S, PGA 0.35 g\n" + text,
    "upper case": str.upper,
}
VALUES = np.array([0.0, -0.125, 0.03, 1.5])
PEER = "PEER\nSOME EVENT\nACCELERATION TIME HISTORY IN UNITS OF G\n{}\n 0. -.125E+00 .3E-01\n1.5\n"
AT2 = PEER.format("NPTS=  4, DT= .02000 SEC")
CHANNEL = """Corrected accelerogram
Chan  {}: {}
 3 points of accel data equally spaced at 0.020 sec, in cm/sec2. (8f10.6)
{}
 3 points of veloc data equally spaced at 0.020 sec, in cm/sec.  (8f10.7)
 9.0000000 9.0000000 9.0000000
/&  End of data
"""
V2 = CHANNEL.format(1, " 90 Deg", "100.000000200.000000-50.000000") + CHANNEL.format(
    2, " Up", "  1.000000  2.000000  3.000000"
)
CSV = "time,acc (g)\n0,0\n0.02,-0.125\n0.04,0.03\n0.06,1.5\n"
quick = settings(
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)


@pytest.fixture
def read(tmp_path):
    def read(content, **options):
        path = tmp_path / "record"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return pf.read_ground_motion(path, **options)

    return read


@pytest.mark.parametrize("resaved", RESAVED)
@pytest.mark.parametrize(("name", "options", "count", "dt", "peak", "time"), RECORDS)
def test_published_records_have_their_count_step_and_peak(
    read, resaved, name, options, count, dt, peak, time
):
    motion = read(RESAVED[resaved](shared(f"data/ground_motion/{name}").read_text()), **options)
    index = np.abs(motion.values).argmax()
    assert (len(motion.values), motion.dt) == (count, dt)
    assert (motion.values[index], motion.times[index]) == pytest.approx((peak, time), rel=2e-5)


@pytest.mark.parametrize(
    "text",
    [
        AT2,
        AT2.replace("0. -.125E+00", ".0E+00-.125D+00"),
        PEER.format("    4   0.02  NPTS, DT"),
        PEER.format("npts=4 dt=2e-2"),
        CSV,
        *(CSV.replace(",", separator) for separator in (";", "\t", " ", "   ", "|", ", ")),
        *(CSV.replace(",", separator).replace(".", ",") for separator in (";", "\t", " ")),
        CSV.replace("\n", ",\n"),
        CSV.replace("\n", "\n\n,\n"),
        CSV.replace("\n", "\r"),
        CSV.replace("time,acc (g)", "El Centro, 1940\ntime,acc\ns,g"),
        CSV.replace("time,acc (g)", "# units: g\n# t a"),
        CSV.replace("acc (g)", "acc_g"),
        CSV.replace("(g)", "（g）").replace("1.5", "１.５"),
        "Units: g\n0 0\n-0.125 0.02\n0.03 0.04\n1.5 0.06",
        '"t";"a [G]"\n"0";"0"\n"0,02";"−0,125"\n"0,04";"0,03"\n"0,06";"1,5"',
        "acc (g),Time (ms)\n0,0\n-0.125,20\n0.03,40\n1.5,60",
        "acc (g),time (milliseconds)\n0,0\n-0.125,20\n0.03,40\n1.5,60",
        *(f"t ({u}),a (g)\n0,0\n2e4,-0.125\n4e4,0.03\n6e4,1.5" for u in ("us", "µs")),
        ",time,acc (g)\n0,0,0\n1,0.02,-0.125\n2,0.04,0.03\n3,0.06,1.5",
    ],
)
def test_every_spelling_gives_the_same_record(read, text):
    motion = read(text)
    np.testing.assert_allclose(motion.values, VALUES * G)
    assert motion.dt == 0.02


@pytest.mark.parametrize("text", ["0\n-0,125\n0,03\n1,5", "1 0\n2 -0.125\n3 0.03\n4 1.5"])
def test_decimal_commas_and_row_numbers_are_not_taken_for_times(read, text):
    np.testing.assert_allclose(read(text, units="cm/s2", dt=0.1).values, VALUES / 100)


def test_a_wrapped_series_is_told_from_three_channels(read):
    options = {"units": "m/s2", "dt": 0.01, "channel": 2}
    waves = np.sin(np.arange(300) * np.array([[0.1], [0.13], [0.2]])).round(4)
    channels, wrapped = (
        "\n".join(" ".join(map(str, row)) for row in rows)
        for rows in (waves.T, waves[0].reshape(-1, 3))
    )
    np.testing.assert_array_equal(read(channels, **options).values, waves[1])
    with pytest.raises(ValueError, match="wrapped"):
        read(wrapped, **options)


def test_a_channel_is_chosen_by_number_direction_or_name(read):
    for channel in (1, 90, "90", "90 Deg"):
        np.testing.assert_allclose(read(V2, channel=channel).values, [1, 2, -0.5])
    for channel in (2, "2", "UP"):
        np.testing.assert_allclose(read(V2, channel=channel).values, [0.01, 0.02, 0.03])
    for channel in (2, "ew", "EW (gal)"):
        motion = read("t,NS (g),EW (gal)\n5,1,2\n5.5,3,4", channel=channel)
        assert (motion.values.tolist(), motion.t0) == ([0.02, 0.04], 5)


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("1\n3\n2", {}, "its units or its time step"),
        ("1\n3\n2", {"units": "g"}, "Pass dt="),
        ("PGA 0.35 g\n1\n3\n2", {"dt": 1}, "Pass units="),
        ("1 0.5\n2 0.1\n3 0.2", {"units": "g"}, "Pass dt="),
        (CSV, {"units": "m/s2"}, "states its units as g"),
        (CSV, {"units": "furlongs"}, "units must be"),
        (CSV, {"dt": 0.01}, "time step is 0.02"),
        (CSV, {"dt": -1}, "dt must be"),
        (CSV + "0.1,0\n", {}, "line 6 has 0.1 after 0.06"),
        (CSV.replace("0.03", ""), {}, "line 4 has 1 value"),
        (CSV.replace("0.03", "nan"), {}, "line 4 has 'nan'"),
        (CSV.replace("\n0,0\n", "\n0,O\n"), {"units": "g"}, "line 2 has 'O'"),
        (CSV.replace("(g)", "(cm/s)"), {"units": "g"}, "not an acceleration"),
        (AT2.replace("1.5", ""), {}, "promises 4 points, but there are 3"),
        (AT2 + "7", {}, "promises 4 points, but there are 5"),
        (AT2.replace("ACCELERATION", "VELOCITY"), {}, "velocity record"),
        (V2, {}, r"1 \(90 deg\), 2 \(up\): choose one"),
        (V2, {"channel": 3}, "fits none"),
        (V2.replace("  3.000000", ""), {"channel": 2}, "promises 3 points"),
        ("0 1 2\n0.1 3 4", {"units": "g"}, "choose one with channel="),
        ("", {}, "no row of numbers"),
        ("NaN,0\n0.1,1\n0.2,0", {"units": "g"}, "line 1 has 'NaN'"),
        ("#DIV/0!\n1\n0", {"units": "g", "dt": 1}, "line 1 has '#DIV/0!'"),
        ('1\n""\n0\n2', {"units": "g", "dt": 1}, "line 2 is an empty cell"),
        (CSV.replace("time", "time (fortnights)"), {}, "unit of time"),
        (CSV.replace("time", "time_hours"), {}, "unit of time"),
        (CSV.replace("time", "time (0.01 s)"), {}, "unit of time"),
        (CSV.replace("(g)", "(furlongs)"), {"units": "g"}, "unit in 'furlongs' is not known"),
        (CSV.replace("(g)", "(g x 10^-3)"), {"units": "g"}, "is not known"),
        (CSV.replace("(g)", "x 1000 (g)"), {}, "is not known"),
        ("Units: g x 10^-3\n0 1\n0.1 0", {}, "is not known"),
        ("Units: furlongs\n0 1\n0.1 0", {"units": "g"}, "is not known"),
        (CSV.replace("acc (g)", "velocity"), {"units": "cm/s2"}, "velocity record"),
        (CSV.replace("acc (g)", "vel_cm/s"), {"units": "cm/s2"}, "velocity record"),
        (CSV.replace("acc (g)", "disp"), {"units": "cm/s2"}, "displacement record"),
        (CSV.replace("(g)", "(counts)"), {"units": "g"}, "uncalibrated counts"),
        ("VELOCITY TIME SERIES IN UNITS OF CM/S\n0 1\n0.1 0", {"units": "cm/s2"}, "velocity"),
        ('""\n1.5\n0\n2', {"units": "g", "dt": 1}, "line 1 is an empty cell"),
        ("3\n0.1\n0\n0.2", {"units": "g", "dt": 1}, "point count"),
        ("1 2 3 4 5\n0 1 0 1 0", {"units": "g", "dt": 1, "channel": 1}, "wrapped"),
        ("acc (g)\nabout 0\n0.1\n0.2", {"dt": 1}, "line 2 has 'about 0'"),
        (CSV.encode("utf-16"), {}, "Save it as UTF-8"),
        ("1 " * 5000, {}, "each sample on a row"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else None,
)
def test_what_is_absent_or_inconsistent_is_named(read, text, options, message):
    with pytest.raises(ValueError, match=message):
        read(text, **options)


@quick
@given(
    st.lists(st.floats(-1e4, 1e4), min_size=2, max_size=30),
    st.sampled_from([0.001, 0.005, 0.02, 1 / 256]),
    st.sampled_from([",", ";", "\t", " ", " | "]),
    st.sampled_from(["", "A title\n", "time{}acc\n"]),
)
def test_written_columns_read_back_exactly(read, values, dt, separator, heading):
    rows = [f"{index * dt!r}{separator}{value!r}" for index, value in enumerate(values)]
    motion = read(heading.format(separator) + "\n".join(rows), units="m/s2")
    assert (motion.values.tolist(), motion.dt) == (values, dt)


@st.composite
def damaged_files(draw):
    text = draw(st.sampled_from([AT2, V2, CSV, "1\n2\n", ""])).encode()
    pieces = st.sampled_from([b",", b"\n", b'"', b"-", b"0", b"e999", b";", b" ", b"(", b"#"])
    for _ in range(draw(st.integers(0, 4))):
        start = draw(st.integers(0, len(text)))
        stop = start + draw(st.integers(0, 12))
        text = text[:start] + draw(pieces | st.binary(max_size=8)) + text[stop:]
    return text


@pytest.mark.filterwarnings("error")
@settings(quick, max_examples=500)
@given(damaged_files(), st.sampled_from([{}, {"channel": 1}, {"units": "g", "dt": 0.02}]))
def test_any_file_gives_a_signal_or_a_clear_error(read, content, options):
    try:
        motion = read(content, **options)
    except ValueError as error:
        assert str(error).startswith("Cannot read record: ") and str(error).endswith(".")
    else:
        assert np.isfinite(motion.values).all() and len(motion.values) > 1 and motion.dt > 0
