import io

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from edge.core.errors import InputError
from edge.core.messages import Echoes
from edge.files import echo_csv
from edge.files.reader import read_file
from edge.link.gnss import NmeaReader
from edge.link.profile import BUILT_IN, load_profile
from edge.link.protocol import Encoder
from testkit.cli_runner import run_cli_process
from testkit.rail_builders import AVICON_PROFILE, run_scan, simulate_rail

VALID_CSV = """position_mm,channel,time_us,amplitude_db
0.5,N0,59.67,18
0.5,F42,12,-4
2.25,,,
4,B70,30.5,
"""


def parse_csv(tmp_path, text):
    (tmp_path / "echoes.csv").write_text(text, encoding="utf-8", newline="")
    echoes = Echoes.concatenate(list(read_file(tmp_path / "echoes.csv", AVICON_PROFILE)[1]))
    return [
        column.tolist()
        for column in (
            echoes.position_mm,
            echoes.step,
            echoes.channel,
            echoes.time_us,
            np.nan_to_num(echoes.amplitude_db, nan=99),
        )
    ]


@pytest.mark.parametrize(
    "text",
    [
        VALID_CSV,
        "\ufeff" + VALID_CSV.replace("\n", "\r\n"),
        VALID_CSV.replace(",", ";").replace(".", ","),
        VALID_CSV.replace(",", "\t"),
        VALID_CSV.upper(),
        VALID_CSV.lower().replace(",", ", "),
        "Run 7, left rail\n\n" + VALID_CSV.replace("\n2.25,,,", "\n,,,\n\n2.25") + "\n\n",
        VALID_CSV.replace("position_mm", "Position (mm)"),
    ],
)
def test_echo_list_accepts_common_csv_dialects(tmp_path, text):
    assert parse_csv(tmp_path, text) == [
        [0.5, 2.25, 4],
        [0, 0, 2],
        [0, 7, 6],
        [59.67, 12, 30.5],
        [18, -4, 99],
    ]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "no header"),
        (VALID_CSV.partition("\n")[0], "no steps"),
        (VALID_CSV.replace("F42", "F37"), "line 3: channel 'F37'"),
        (VALID_CSV.replace("30.5", "nan"), "line 5: time_us"),
        (VALID_CSV.replace("30.5", ""), "line 5: a row needs"),
        (VALID_CSV.replace("59.67", "59,67"), "line 2: more cells"),
        (VALID_CSV.replace("4,B70", '"1,004",B70'), "thousands"),
        (VALID_CSV.replace("N0", '"N0'), "quote"),
    ],
)
def test_invalid_echo_list_error_names_line(tmp_path, text, cause):
    with pytest.raises(InputError, match=f"echoes.csv.*{cause}"):
        parse_csv(tmp_path, text)


@given(st.integers(1, 900))
def test_steps_are_independent_of_chunk_size(tmp_path_factory, chunk_size):
    echoes, text = simulate_rail(200, cracks=[100]), io.StringIO()
    echo_csv.write_echo_list(text, [echoes], AVICON_PROFILE)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(echo_csv, "CHUNK_CHARACTERS", chunk_size)
        positions, steps, *_ = parse_csv(tmp_path_factory.mktemp("chunks"), text.getvalue())
    assert (positions, steps) == (echoes.position_mm.tolist(), echoes.step.tolist())


@given(st.text('0123456789.,;-"N\n e', max_size=40))
def test_arbitrary_text_is_parsed_or_rejected(tmp_path_factory, text):
    try:
        positions = parse_csv(tmp_path_factory.mktemp("text"), VALID_CSV + text)[0]
    except InputError:
        return
    assert positions[:3] == [0.5, 2.25, 4]
    assert np.isfinite(positions).all()


CELLS = {
    "number": [
        "1.5",
        "30",
        " 4",
        "1e1",
        "+2",
        "",
        "",
        " ",
        "-0",
        "nan",
        "inf",
        "1_0",
        "700",
        "9e98",
        "1,5",
    ],
    "name": ["N0", "N0", "f42", " B70 ", "", "F37", "N0" + " " * 14 + "x", "\u00e9", "N0\0"],
}
ROWS = st.tuples(*(st.sampled_from(CELLS[kind]) for kind in ("number", "name", "number", "number")))


@given(st.lists(ROWS, max_size=2), st.sampled_from(",;\t"), st.sampled_from(["\n", "\r\n", "\r"]))
@settings(max_examples=400)
def test_fast_parser_matches_general_parser(tmp_path_factory, rows, separator, line_ending):
    text = VALID_CSV.replace(",", separator) + "".join(separator.join(row) + "\n" for row in rows)
    directory, results = tmp_path_factory.mktemp("rows"), []
    with pytest.MonkeyPatch.context() as patch:
        for _ in ("fast", "general"):
            try:
                results.append(parse_csv(directory, text.replace("\n", line_ending)))
            except InputError as error:
                results.append(str(error))
            patch.setattr(echo_csv._EchoCsvParser, "parse_rows_fast", lambda *_: None)
    assert results[0] == results[1]


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("step_mm", "stepmm", "step_mm: Field required"),
        ('"F58F"', '"f58g"', "same name"),
        ("direction = 1, ", "", "needs an angle_deg and a direction"),
        ("format = 1", "format = 2", "format"),
        ("= 73", "= nan", "finite"),
        ("]", "", "TOML"),
    ],
)
def test_invalid_profile_error_names_cause(tmp_path, old, new, cause):
    (tmp_path / "custom.toml").write_text(
        (BUILT_IN / "avicon31.toml").read_text().replace(old, new)
    )
    with pytest.raises(InputError, match=f"custom.toml.*{cause}"):
        load_profile(tmp_path / "custom.toml")


def test_truncated_recording_is_read_up_to_truncation(tmp_path):
    data = b"".join(map(Encoder(), simulate_rail(8000, cracks=[2000, 7000]).split_into_blocks(64)))
    (tmp_path / "truncated.flawd").write_bytes(data[: len(data) // 2])
    *events, summary = run_scan(tmp_path / "truncated.flawd", "--instrument", "avicon31")
    assert [round(event["position_mm"], -2) for event in events if event["event"] == "alarm"] == [
        2000
    ]
    assert 3000 < summary["inspected_mm"] < 4200


def test_invalid_files_report_one_line_errors_and_valid_files_are_scanned(tmp_path):
    for name, content in {
        "good.csv": VALID_CSV.encode(),
        "bad.csv": b"\xff\x00",
        "bad.png": b"x",
        "bad.flawd": b"FLWD",
    }.items():
        (tmp_path / name).write_bytes(content)
    invalid_names = ["bad.csv", "bad.png", "bad.flawd", "absent.csv"]
    result = run_cli_process(
        "scan", "--instrument", "avicon31", *invalid_names, "good.csv", cwd=tmp_path, check=False
    )
    assert result.returncode == 2
    assert [line.split(": ")[1] for line in result.stderr.splitlines()] == invalid_names
    assert "good.csv: alarms: 0" in result.stdout


GGA = b"$GPGGA,123519,4807.038,N,01131.000,W,1,08,0.9,545.4,M,46.9,M,,*55\r\n"


@given(st.binary(max_size=30), st.integers(1, 30))
def test_nmea_reader_tolerates_noise_and_fragmentation(noise, chunk_size):
    data, reader = noise + b"\n" + GGA.replace(b"4807", b"4907") + GGA, NmeaReader()
    fixes = [
        fix
        for offset in range(0, len(data), chunk_size)
        for fix in reader(data[offset : offset + chunk_size])
    ]
    assert [(round(fix.latitude, 4), round(fix.longitude, 4)) for fix in fixes] == [
        (48.1173, -11.5167)
    ]
