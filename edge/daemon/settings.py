"""The settings that are common to rail and wheel inspection."""

from __future__ import annotations

import re
import socket
from ipaddress import ip_address
from pathlib import Path
from typing import Annotated, Literal

from pydantic import (
    Field,
    IPvAnyAddress,
    SecretStr,
    ValidationInfo,
    field_validator,
    model_validator,
)

from edge.core.toml_config import FilePath, LocalPath, StrictModel, resolve_config_path
from edge.journal import schema
from edge.link.profile import Profile, list_built_in_profiles, load_profile
from edge.link.stream import LinkSettings
from edge.outputs.mqtt import MqttSettings
from edge.outputs.serial_line import SerialSettings
from edge.outputs.webhook import WebhookSettings

SOCKET_NAME = "control.sock"  # relative to the state directory
OutputSettings = Annotated[
    SerialSettings | MqttSettings | WebhookSettings, Field(discriminator="type")
]


class ConsoleSettings(StrictModel):
    host: IPvAnyAddress = ip_address("127.0.0.1")
    port: int = Field(default=8600, ge=0, le=65535)  # 0 disables the console
    token: SecretStr | None = Field(default=None, min_length=16)
    certificate: FilePath | None = None  # PEM; `certificate` and `key` enable HTTPS
    key: FilePath | None = None

    @model_validator(mode="after")
    def _validate_security(self) -> ConsoleSettings:
        if not (self.host.is_loopback or self.token):
            raise ValueError(f"a console on the non-loopback host {self.host} needs a token")
        if bool(self.certificate) != bool(self.key):
            raise ValueError("HTTPS needs both a certificate and its key")
        return self


class StorageSettings(StrictModel):
    recordings_gb: float = Field(default=20, gt=0)
    keep_free_mb: float = Field(default=500, ge=0)  # reserved for the journal


class Settings(StrictModel):
    format: Literal[1] = 1
    box: str = Field(
        default_factory=lambda: re.sub(r"[^\w.-]", "_", socket.gethostname())[:64],
        pattern=r"^[\w.-]{1,64}$",
    )
    instrument: Profile
    state: LocalPath = Path("/var/lib/flawd")
    keys: LocalPath = Field(default=Path("keys"), validate_default=True)
    backend: Literal["auto", "tensorrt", "cpu"] = "auto"
    max_lag_s: float = Field(default=10, gt=0)
    link: LinkSettings
    outputs: tuple[OutputSettings, ...] = ()
    console: ConsoleSettings = ConsoleSettings()
    storage: StorageSettings = StorageSettings()

    @field_validator("instrument", mode="plain")
    @classmethod
    def _load_instrument_profile(cls, name: object, info: ValidationInfo) -> Profile:
        is_built_in = str(name).lower() in list_built_in_profiles()
        return load_profile(
            str(name) if is_built_in else resolve_config_path(Path(str(name)), info)
        )

    @model_validator(mode="after")
    def _validate_unique_output_names(self) -> Settings:
        names = [output.name for output in self.outputs]
        if len(set(names)) < len(names):
            raise ValueError(f"two outputs have the same name in {names}; expected unique names")
        return self

    @property
    def journal(self) -> Path:
        return self.state / schema.JOURNAL_FILE_NAME

    @property
    def socket(self) -> Path:
        return self.state / SOCKET_NAME
