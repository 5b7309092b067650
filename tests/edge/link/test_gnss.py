from functools import reduce
from operator import xor

import pytest
from hypothesis import given
from hypothesis import strategies as st

from edge.core.messages import GnssFix
from edge.link.gnss import NmeaReader

EXPECTED_FIX = GnssFix(48.1173, 11.5166667)
POSITION = "4807.038,N,01131.000,E"


def encode_sentence(text):
    return f"${text}*{reduce(xor, text.encode(), 0):02X}\r\n".encode()


def format_gga(quality=1, satellites="08", dilution="0.9", second=0, position=POSITION):
    return f"GNGGA,1235{second:02},{position},{quality},{satellites},{dilution},545.4,M,46.9,M,,"


def format_rmc(suffix=",A", status="A", second=0, position=POSITION):
    return f"GNRMC,1235{second:02},{status},{position},1.2,84.4,020127,,{suffix}"


def format_gsa(fix_type=3, dilution="1.3", satellites="04,05,09,12"):
    return f"GNGSA,A,{fix_type},{satellites}{',' * (11 - satellites.count(','))},2.5,{dilution},2.1"


def parse_fixes(*texts):
    return NmeaReader()(b"".join(map(encode_sentence, texts)))


@pytest.mark.parametrize(
    "text",
    [
        *(format_gga(quality) for quality in (1, 2, 3, 4, 5, 9)),
        format_gga(satellites="04", dilution="6.0"),
        format_gga(satellites="", dilution=""),
        *(format_rmc(suffix) for suffix in ("", ",", ",A", ",D", ",F", ",P", ",R", ",A,S", ",D,V")),
    ],
)
def test_measured_fix_is_accepted(text):
    assert parse_fixes(text) == [EXPECTED_FIX]


@pytest.mark.parametrize(
    "text",
    [
        *(format_gga(quality) for quality in ("", 0, 6, 7, 8, "x")),
        *(format_gga(dilution=dilution) for dilution in ("6.1", "99.99", "nan", "-1", "x")),
        format_gga(satellites="03"),
        *(
            format_rmc(suffix)
            for suffix in (",E", ",M", ",S", ",N", ",E,S", ",A,C", ",A,U", ",A,E")
        ),
        format_rmc(status="V"),
        *(
            format_rmc(position=position)
            for position in (
                "4807.038,,01131.000,E",
                "4807.038,N,,E",
                "4867.0,N,01131.000,E",
                ",,,",
            )
        ),
        format_gga(position="9107.038,N,01131.000,E"),
    ],
)
def test_estimated_manual_simulated_or_poor_fix_is_dropped(text):
    assert parse_fixes(text) == []


@pytest.mark.parametrize(
    "poor_sentence",
    [
        format_gga(6),
        format_gga(dilution="9.0"),
        format_gsa(1, satellites=""),
        format_gsa(2),
        format_gsa(dilution="9.0"),
    ],
)
def test_rmc_is_dropped_while_gga_or_gsa_reports_poor_fix(poor_sentence):
    assert parse_fixes(poor_sentence, format_rmc(), format_rmc(second=1)) == []
    assert parse_fixes(
        poor_sentence, format_rmc(), format_gsa(), format_gga(second=1), format_rmc(second=1)
    ) == [EXPECTED_FIX, EXPECTED_FIX]


def test_gga_without_dilution_uses_gsa_dilution():
    assert parse_fixes(format_gsa(dilution="9.0"), format_gga(dilution="")) == []


def test_unused_constellation_does_not_invalidate_fix():
    assert parse_fixes(format_gsa(), format_gsa(1, "", satellites=""), format_rmc()) == [
        EXPECTED_FIX
    ]


def test_rmc_before_gga_is_validated_by_that_gga():
    reader = NmeaReader()
    reader(encode_sentence(format_rmc()) + encode_sentence(format_gga()))
    assert (
        reader(encode_sentence(format_rmc(second=1)))
        + reader(encode_sentence(format_gga(dilution="9.0", second=1)))
        == []
    )
    assert reader(
        encode_sentence(format_rmc(second=2)) + encode_sentence(format_gga(second=2))
    ) == [EXPECTED_FIX]
    assert reader(
        encode_sentence(format_rmc(second=3)) + encode_sentence(format_rmc(second=4))
    ) == [EXPECTED_FIX], "GGA has been switched off"


@st.composite
def draw_corrupt_sentence(draw):
    """Draw a corrupt sentence with a valid checksum, so that the corruption reaches the fields."""
    fields = draw(
        st.sampled_from([format_gga(), format_rmc(), format_rmc(",A,S", second=1), format_gsa()])
    ).split(",")
    fields[draw(st.integers(1, len(fields) - 1))] = draw(st.text("0169.-+eAENSVnaif ", max_size=9))
    return encode_sentence(",".join(fields[: draw(st.sampled_from([2, 5, 8, 99, 99, 99]))]))


@given(st.lists(draw_corrupt_sentence() | st.binary(max_size=40), max_size=12), st.integers(1, 99))
def test_fixes_are_in_range_and_independent_of_chunk_size(chunks, chunk_size):
    data, reader = b"".join(chunks), NmeaReader()
    fixes = [
        fix
        for offset in range(0, len(data), chunk_size)
        for fix in reader(data[offset : offset + chunk_size])
    ]
    assert fixes == NmeaReader()(data)
    assert all(abs(fix.latitude) <= 90 and abs(fix.longitude) <= 180 for fix in fixes)
    assert (
        reader(b"\n" + encode_sentence(format_gsa()) + encode_sentence(format_gga(second=9)))[-1]
        == EXPECTED_FIX
    )


@pytest.mark.parametrize(
    "preceding", [format_gsa(fix_type=2), format_rmc(",E"), format_rmc(status="V")]
)
def test_valid_gga_does_not_override_invalid_gsa_or_rmc(preceding):
    assert parse_fixes(preceding, format_gga()) == []
