"""An output that sends each event as JSON in an HTTP POST request."""

from __future__ import annotations

import http.client
import json
import re
from collections.abc import Mapping
from typing import Any, Literal
from urllib.parse import urlsplit

from pydantic import SecretStr, field_validator

from edge.core.status import Status
from edge.core.toml_config import StrictModel
from edge.link.transports import validate_host
from edge.outputs.outbox import RefusedError

TIMEOUT_S = 3.0
SERVER_UNAVAILABLE_STATUSES = (502, 503, 504)  # any other status may be specific to one event


class WebhookSettings(StrictModel):
    type: Literal["http"]
    name: str = "http"
    url: SecretStr  # many URLs contain an API key
    token: SecretStr | None = None

    @field_validator("url")
    @classmethod
    def _validate_url(cls, url: SecretStr) -> SecretStr:
        try:
            parts = urlsplit(url.get_secret_value())
            port = parts.port
        except ValueError:  # the exception's message would contain the secret URL
            raise ValueError("the host or port is not valid") from None
        if (
            parts.scheme not in ("http", "https")
            or not parts.hostname
            or parts.username
            or port == 0
        ):
            raise ValueError("expected http://HOST/... or https://HOST/..., with no user name")
        validate_host(parts.hostname)
        if not re.fullmatch(r"[!-~]*", parts.path + parts.query):
            raise ValueError(
                "the path has a space or another character that must be percent-encoded"
            )
        return url

    @field_validator("token")
    @classmethod
    def _validate_token(cls, token: SecretStr | None) -> SecretStr | None:
        if token and not re.fullmatch(r"[ -~]+", token.get_secret_value()):
            raise ValueError("expected one line of ASCII")
        return token

    def open(self, device_name: str) -> WebhookOutput:
        return WebhookOutput(self)


class WebhookOutput:
    """An HTTP output that uses no redirects or proxies, so alarms reach only the configured URL."""

    def __init__(self, settings: WebhookSettings) -> None:
        self._url = urlsplit(settings.url.get_secret_value())
        self._headers = {"Content-Type": "application/json"}
        if settings.token:
            self._headers["Authorization"] = f"Bearer {settings.token.get_secret_value()}"

    def send(self, message: Mapping[str, Any]) -> None:
        url = self._url
        connection_class = (
            http.client.HTTPSConnection if url.scheme == "https" else http.client.HTTPConnection
        )
        target = (url.path or "/") + (f"?{url.query}" if url.query else "")
        connection = connection_class(url.netloc, timeout=TIMEOUT_S)
        try:
            connection.request(
                "POST",
                target,
                json.dumps(message),
                self._headers | {"Idempotency-Key": message["id"]},
            )
            status = connection.getresponse().status
        except (http.client.HTTPException, ValueError) as error:  # the message may contain a secret
            raise ConnectionError(f"{url.hostname}: {type(error).__name__}") from None
        finally:
            connection.close()
        if not 200 <= status < 300:
            raise (ConnectionError if status in SERVER_UNAVAILABLE_STATUSES else RefusedError)(
                f"{url.hostname}: HTTP {status}"
            )

    def publish_heartbeat(self, status: Status) -> None:
        """Do nothing: a webhook's receiver polls /healthz instead."""

    def close(self) -> None:
        """Do nothing: each request uses a new connection."""
