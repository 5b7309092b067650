"""The layout of a vendor's fixed-length binary frame. One frame is one encoder step."""

from __future__ import annotations

from typing import Literal

from pydantic import Field, model_validator

from edge.core.toml_config import StrictModel


class IntegerField(StrictModel):
    """An integer at a byte offset. Its value is (raw & mask, shifted down) * scale + add."""

    at: int = Field(ge=0)
    type: Literal["u8", "i8", "u16", "i16", "u24", "i24", "u32", "i32"]
    mask: int | None = Field(default=None, gt=0, lt=2**32)
    scale: float = 1
    add: float = 0

    @property
    def size_bytes(self) -> int:
        return int(self.type[1:]) // 8

    @property
    def bit_count(self) -> int:
        return self.mask.bit_count() if self.mask else 8 * self.size_bytes


class EchoSlot(StrictModel):
    """The fields of one echo in a frame. A channel may have several slots."""

    channel: str
    time_us: IntegerField
    amplitude_db: IntegerField | None = None
    empty: int = 0  # the raw time that means no echo


class Checksum(StrictModel):
    """A checksum at offset `at` over the bytes from `first` up to `at`."""

    kind: Literal["sum8", "xor8", "sum16", "crc16-ccitt", "crc16-modbus", "crc32"]
    at: int = Field(gt=0)
    first: int = Field(default=0, ge=0)

    @property
    def integer_field(self) -> IntegerField:
        types_by_kind: dict[str, Literal["u8", "u32"]] = {
            "sum8": "u8",
            "xor8": "u8",
            "crc32": "u32",
        }
        return IntegerField(at=self.at, type=types_by_kind.get(self.kind, "u16"))


class FrameLayout(StrictModel):
    sync: str = Field(pattern=r"^([0-9A-Fa-f]{2} ?){1,8}$")
    length: int = Field(ge=4, le=4096)
    byte_order: Literal["little", "big"]
    position_mm: IntegerField  # a counter that may wrap
    rail: IntegerField | None = None
    checksum: Checksum | None = None
    echoes: tuple[EchoSlot, ...] = Field(min_length=1)

    @model_validator(mode="after")
    def _check_field_bounds(self) -> FrameLayout:
        fields = [
            self.position_mm,
            self.rail,
            self.checksum.integer_field if self.checksum else None,
        ]
        fields += [field for slot in self.echoes for field in (slot.time_us, slot.amplitude_db)]
        for field in filter(None, fields):
            if field.at + field.size_bytes > self.length:
                raise ValueError(f"the field at byte {field.at} ends past length={self.length}")
        return self

    @property
    def wrap_mm(self) -> float:
        """The distance after which the position counter wraps around."""
        return (1 << self.position_mm.bit_count) * abs(self.position_mm.scale)
