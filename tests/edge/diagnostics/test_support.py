import os
import zipfile

import pytest
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec

from edge.diagnostics.redaction import Redactor
from testkit.cli_runner import run_cli_process

BASE_CONFIG = 'instrument = "egt60"\nstate = "."\nlink.address = "tcp-listen://127.0.0.1:7600"\n'
MQTT_OUTPUT = '[[outputs]]\ntype = "mqtt"\n'
PRIVATE_KEY_PEM = (
    ec.generate_private_key(ec.SECP256R1())
    .private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    .decode()
)


@pytest.mark.parametrize(
    "lines",
    [
        MQTT_OUTPUT + 'password = "sesame"',
        MQTT_OUTPUT + 'username = "sesame"',
        MQTT_OUTPUT + 'pasword = "sesame"',
        MQTT_OUTPUT + 'password = ["sesame"]',
        MQTT_OUTPUT + 'password.host = "sesame"',
        MQTT_OUTPUT + 'host = "mqtts://me:sesame@localhost"',
        MQTT_OUTPUT + 'host = "me:sesame@localhost"',
        MQTT_OUTPUT + 'host = "localhost/hook/sesame?sig=sesame"',
        MQTT_OUTPUT + 'host = "mqtt://me:sesame x/y@localhost"',
        'outputs = [{ type = "open-sesame" }]',
        MQTT_OUTPUT + 'host = "localhost" # was sesame',
        MQTT_OUTPUT + "password = sesame",
        MQTT_OUTPUT + 'password = "open sesame',
        MQTT_OUTPUT + 'password = """\nsesame = 1\n',
        MQTT_OUTPUT + 'password = "x"\npassword = "sesame"',
        'console = { port = 0, token = "sesame" }',
        'outputs = [{ type = "http", url = "http://localhost/hooks/sesame" }]',
        'outputs = [{ type = "mqtt", host = "https://localhost?k=sesame" }]',
        '# password = "sesame"',
        "sesame",
    ],
)
def test_config_is_shown_with_secrets_redacted(lines):
    settings = Redactor(BASE_CONFIG + lines).redacted_config
    assert "sesame" not in settings
    assert 'link.address = "tcp-listen://127.0.0.1:7600"' in settings


@pytest.mark.parametrize(
    "log_text",
    [
        "https://localhost/services/sesame",
        "tcp://me:sesame@localhost:7600",
        "Authorization: Bearer sesame",
        "token='open sesame'",
    ],
)
def test_log_secrets_absent_from_config_are_redacted(log_text):
    redacted = Redactor(BASE_CONFIG).redact_text(f"first line\nrefused {log_text}\nlast line")
    assert "sesame" not in redacted
    assert redacted.startswith("first line\nrefused ")
    assert redacted.endswith("\nlast line")


@pytest.mark.parametrize(
    "log_text",
    [PRIVATE_KEY_PEM, repr(PRIVATE_KEY_PEM), PRIVATE_KEY_PEM.replace("\n", "\nJan 2 flawd[7]: ")],
)
def test_private_keys_in_log_are_redacted(log_text):
    redacted = Redactor(BASE_CONFIG).redact_text(log_text)
    assert [line for line in PRIVATE_KEY_PEM.splitlines()[1:-1] if line in redacted] == []


@pytest.mark.parametrize(
    ("lines", "expected_diagnosis"),
    [
        ('host = "localhost"\npassword = "sesame"', "not running"),
        (
            f'host = "localhost"\npassword = "sesame"\nkey = """{PRIVATE_KEY_PEM}"""',
            "FAULT configuration",
        ),
        ('host = "localhost"\n# password = "sesame"\nport = ', "not valid UTF-8 TOML"),
    ],
    ids=["valid", "invalid", "no TOML"],
)
@pytest.mark.slow
def test_archive_contains_diagnostics_log_and_config_without_secrets(
    tmp_path, lines, expected_diagnosis
):
    (tmp_path / "flawd.toml").write_text(BASE_CONFIG + MQTT_OUTPUT + lines)
    (tmp_path / "journalctl").write_text("#!/bin/sh\necho the broker refused sesame\n")
    (tmp_path / "journalctl").chmod(0o755)
    environment = os.environ | {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
    run_cli_process("support", "--config", "flawd.toml", cwd=tmp_path, env=environment)
    with zipfile.ZipFile(next(tmp_path.glob("flawd-support-*.zip"))) as archive:
        texts = {name: archive.read(name).decode() for name in archive.namelist()}
    assert expected_diagnosis in texts["doctor.txt"]
    assert "the broker refused <hidden>" in texts["flawd.log"]
    assert 'host = "localhost"' in texts["configuration.txt"]
    all_text = "".join(texts.values())
    assert [
        secret for secret in ("sesame", *PRIVATE_KEY_PEM.splitlines()[1:-1]) if secret in all_text
    ] == []


def test_existing_output_file_is_not_overwritten(tmp_path):
    (tmp_path / "existing").write_text("original")
    process = run_cli_process(
        "support", "--config", tmp_path / "none.toml", "--out", tmp_path / "existing", check=False
    )
    assert (process.returncode, (tmp_path / "existing").read_text()) == (2, "original")
