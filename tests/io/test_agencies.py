import numpy as np
import pytest
from locations import shared

import pymc_falsify as pf

KNET, ESM = "AOM0011801241951.EW", "HI.ARS1..HNE.D.20190728.160908.C.ACC.ASC"
COSMOS, SMC, GEONET = "Cosmos12TimeSeriesTest.v1", "0111a.smc", "20161113_110259_WTMC_20.V2A"
#: The channel, and the count, time step and peak in m/s² that each header states.
RECORDS = {
    KNET: ("EW", 10200, 0.01, 0.04078),
    ESM: ("HNE", 19128, 0.005, 0.00300),
    COSMOS: (340, 7000, 0.01, 1.620),
    SMC: (None, 6001, 0.005, 1.044),
    GEONET: ("N28W", 8192, 0.02, 9.733),
    "CE58667.V2": ("H1", 7500, 0.01, 0.2711),
    "CITOW2.RAW": (1, 35562, 0.01, 4.2885),
    "ce01336_CHAN15.V2": (15, 5690, 0.01, 3.0502),
    "IELC180.AT2": (None, 4000, 0.01, 3.0683),
    # This is the record of elcentro_chopra.csv, without its leading zero.
    "el_centro.AT2": (None, 1559, 0.02, 3.1266),
}


@pytest.fixture
def read(tmp_path):
    def read(name, change=str, **options):
        path = tmp_path / "record"
        path.write_text(change(shared(f"data/ground_motion/{name}").read_text()))
        return pf.read_ground_motion(path, **{"channel": RECORDS[name][0], **options})

    return read


@pytest.mark.parametrize("change", [str, lambda text: f"A title\r\n{text.upper()}\n\n"])
@pytest.mark.parametrize("name", RECORDS)
def test_a_record_has_the_count_step_and_peak_of_its_header(read, name, change):
    motion, (_, count, dt, peak) = read(name, change), RECORDS[name]
    assert (len(motion.values), motion.dt) == (count, dt)
    assert np.abs(motion.values).max() == pytest.approx(peak, rel=3e-4)


@pytest.mark.parametrize("share", [0.02, 0.5, 0.98])
@pytest.mark.parametrize("name", RECORDS)
def test_a_truncated_record_is_refused(read, name, share):
    with pytest.raises(ValueError, match="cut short"):
        read(name, lambda text: text[: int(share * len(text))])


@pytest.mark.parametrize("name", [KNET, SMC, "IELC180.AT2"])
def test_a_record_that_ends_within_its_last_number_is_refused(read, name):
    with pytest.raises(ValueError, match="ends within a number"):
        read(name, lambda text: text.rstrip()[:-4])


@pytest.mark.parametrize(
    ("name", "old", "new", "message"),
    [
        (KNET, "3920(gal)", "7840(gal)", "peak of 4.078"),
        (KNET, "Scale Factor", "", "uncalibrated counts"),
        (KNET, "100Hz", "200Hz", "promises 20400"),
        (ESM, "TYPE: ACCELERATION", "TYPE: VELOCITY", "velocity record"),
        (ESM, "UNITS: cm/s^2", "UNITS: m/s^2", "peak of 0.300022"),
        (ESM, "UNITS: cm/s^2", "UNITS: counts", "uncalibrated counts"),
        (ESM, "_S: 0.005000", "_S: 0.010000", "duration of 95.640"),
        (COSMOS, "Corrected acceleration", "Displacement data", "displacement record"),
        (COSMOS, "units=cm/sec2(04)", "units=counts(50)", "uncalibrated counts"),
        (COSMOS, "units=cm/sec2(04)", "units=g(02)", "both as cm/s2 and as g"),
        (COSMOS, "       2       1       4", "       2       2       4", "velocity record"),
        (COSMOS, "-161.962000", "-261.962000", "peak of -261.962"),
        (SMC, "2 CORRECTED ACCELEROGRAM", "3 VELOCITY", "velocity record"),
        (SMC, "0.2000000E+03", "0.1700000E+39", "uneven times"),
        (SMC, "0.1044078E+03", "0.2044078E+03", "peak of 204.4"),
        (GEONET, "-9733.1 mm/s/s", "-9733.1 cm/s/s", "peak of -9733.1"),
        ("CE58667.V2", "in cm/sec2", "in g", "peak of 27.114"),
        ("CE58667.V2", "of accel data", "of veloc data", "velocity record"),
        ("CITOW2.RAW", "units of g.", "units of counts.", "uncalibrated counts"),
        ("IELC180.AT2", "UNITS OF G", "UNITS OF CM/S", "velocity record"),
    ],
)
def test_a_mislabelled_record_is_refused_by_name(read, name, old, new, message):
    with pytest.raises(ValueError, match=message):
        read(name, lambda text: text.replace(old, new))


@pytest.mark.parametrize(
    ("name", "channel", "peak"),
    [(GEONET, "up", 18.0219), (GEONET, 2, 7.9664), ("CE58667.V2", "h2", 0.26411)],
)
def test_each_channel_has_its_own_peak(read, name, channel, peak):
    assert np.abs(read(name, channel=channel).values).max() == pytest.approx(peak, rel=1e-4)


def test_cosmos_samples_follow_the_format_that_their_header_names(read):
    expected = read(COSMOS).values

    def rewritten(text):
        header = text[: text.index("(8F10.5)")]
        rows = (100 * expected).reshape(-1, 5)
        body = "\n".join("".join(f"{value:13.6E}" for value in row) for row in rows)
        return f"{header}(5E13.6)\n{body}\nEnd-of-data for Chan 1 acceleration\n"

    np.testing.assert_allclose(read(COSMOS, rewritten).values, expected, rtol=1e-6)
