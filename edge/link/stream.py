"""The daemon's live frame source. Each supported protocol is translated into flawd link frames."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Annotated, Literal

from pydantic import AfterValidator, model_validator

from edge.core.errors import InputError
from edge.core.faults import Fault, FaultCode
from edge.core.messages import FrameLoss, KeepAlive
from edge.core.toml_config import LocalPath, StrictModel
from edge.link.micropulse import MicroPulseReader, MicroPulseSettings
from edge.link.profile import Profile, RailProfile, WheelProfile
from edge.link.protocol import Encoder, Framer, is_device_frame
from edge.link.transports import LINK_TIMEOUT_S, Address, Port, ReconnectingTransport
from edge.link.vendor import VendorReader

TCP_SCHEMES = ("tcp", "tcp-listen")
SECOND_SENDER_FAULT_HOLD_S = 3.0


def _validate_address(text: str) -> str:
    try:
        Address.from_url(text)
    except InputError as error:
        raise ValueError(str(error)) from error
    return text


AddressText = Annotated[str, AfterValidator(_validate_address)]


class LinkSettings(StrictModel):
    address: AddressText | None = None
    protocol: Literal["flawd", "vendor", "micropulse"] = "flawd"
    micropulse: MicroPulseSettings | None = None
    folder: LocalPath | None = None  # a directory of B-scan images, instead of an address

    @model_validator(mode="after")
    def _check_source(self) -> LinkSettings:
        if (self.address is None) == (self.folder is None):
            raise ValueError("expected exactly one of `address` and `folder`")
        if (self.protocol == "micropulse") != (self.micropulse is not None):
            raise ValueError('protocol = "micropulse" and [link.micropulse] must be set together')
        return self


FrameTranslator = Callable[[bytes], Sequence[bytes]]  # a protocol's bytes to flawd's frames
TranslatorFactory = Callable[[Port], FrameTranslator]  # called for each new connection


class LinkStream:
    """A frame source that reopens its port after an error or a TCP link timeout."""

    def __init__(self, address: Address, create_translator: TranslatorFactory) -> None:
        self._transport, self._create_translator = ReconnectingTransport(address), create_translator
        self._port: Port | None = None
        self._translate: FrameTranslator
        self._last_frame_s = self._second_sender_seen_s = -math.inf
        self._second_sender = ""

    def read(self) -> Sequence[bytes]:
        try:
            if self._port is None:
                self._port = self._transport.open()
                self._translate = self._create_translator(self._port)
                self._last_frame_s = time.monotonic()
            frames = self._translate(self._port.read())
            now_s = time.monotonic()
            if frames:
                self._last_frame_s = now_s
                if second_sender := self._transport.poll_second_sender():
                    self._second_sender, self._second_sender_seen_s = second_sender, now_s
            elif (
                now_s - self._last_frame_s > LINK_TIMEOUT_S
                and self._transport.address.scheme in TCP_SCHEMES
            ):
                raise TimeoutError("connected, but no valid frame was received")
        except (OSError, InputError):
            self._close_port()
            raise
        return frames

    def get_fault(self) -> Fault | None:
        if time.monotonic() - self._second_sender_seen_s < SECOND_SENDER_FAULT_HOLD_S:
            return Fault(FaultCode.SECOND_INSTRUMENT, self._second_sender)
        return None

    def _close_port(self) -> None:
        if self._port:
            with suppress(OSError):
                self._port.close()
        self._port = None

    def close(self) -> None:
        self._close_port()
        self._transport.close()


def _create_flawd_translator(_: Port) -> FrameTranslator:
    framer, last_data_s = Framer(), time.monotonic()

    def translate_bytes(data: bytes) -> Sequence[bytes]:
        nonlocal last_data_s
        if data:
            last_data_s = time.monotonic()
        # A truncated frame never completes, and would block the smaller frames behind it.
        is_stalled = time.monotonic() - last_data_s > LINK_TIMEOUT_S / 3
        frames = framer.drain() if is_stalled else framer(data)
        # Drop device frames: a replayed recording must not issue operator commands on this device.
        return [frame for frame in frames if not is_device_frame(frame)]

    return translate_bytes


def _create_vendor_factory(profile: RailProfile) -> TranslatorFactory:
    reader, encoder = VendorReader(profile), Encoder()

    def create_translator(_: Port) -> FrameTranslator:
        encoder(FrameLoss("the link was reopened"))
        return lambda data: encoder.encode_frames(reader(data))

    return create_translator


def _create_micropulse_factory(
    settings: MicroPulseSettings, profile: WheelProfile
) -> TranslatorFactory:
    def create_translator(port: Port) -> FrameTranslator:
        port.write(settings.read_commands())
        reader, encoder = MicroPulseReader(settings, profile), Encoder()
        # A MicroPulse sends nothing between wheels, so TCP keep-alive detects a dead link.
        return lambda data: encoder.encode_frames(reader(data) or ([] if data else [KeepAlive()]))

    return create_translator


def open_stream(link: LinkSettings, profile: Profile) -> LinkStream:
    address = Address.from_url(link.address or "")
    if link.protocol == "flawd":
        return LinkStream(address, _create_flawd_translator)
    if link.protocol == "vendor" and isinstance(profile, RailProfile):
        return LinkStream(address, _create_vendor_factory(profile))
    if link.micropulse and isinstance(profile, WheelProfile):
        return LinkStream(address, _create_micropulse_factory(link.micropulse, profile))
    raise InputError(
        f"link.protocol {link.protocol} does not fit the {profile.task} instrument {profile.name}"
    )
