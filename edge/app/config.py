"""The device's configuration file. docs/configuration.md describes each key."""

from __future__ import annotations

from pathlib import Path

from pydantic import Field, TypeAdapter, model_validator

from edge.core.toml_config import read_toml
from edge.daemon.settings import Settings
from edge.link.stream import AddressText
from edge.rail.detection.defect_codes import DefectCodes
from edge.wheel.plc.modbus_server import ModbusSettings
from edge.wheel.recipe import Recipe


class Config(Settings):
    """The daemon's settings, plus those specific to a rail trolley or a wheel cell."""

    gnss: AddressText | None = None
    codes: dict[str, DefectCodes] = Field(default_factory=dict)  # keyed by flaw class
    modbus: ModbusSettings | None = None
    recipes: tuple[Recipe, ...] = ()

    @model_validator(mode="after")
    def _validate_task_settings(self) -> Config:
        if self.instrument.task == "rail":
            if self.modbus or self.recipes:
                raise ValueError(
                    "[modbus] and [[recipes]] are for a wheel cell, and this instrument is for rail"
                )
            return self
        if not (self.modbus and self.recipes) or self.link.folder or self.gnss or self.codes:
            raise ValueError(
                "a wheel cell needs [modbus] and [[recipes]], and has no link.folder, gnss or codes"
            )
        if len({recipe.number for recipe in self.recipes}) < len(self.recipes):
            raise ValueError("two recipes have the same number")
        if incomplete_recipes := [recipe.name for recipe in self.recipes if not recipe.reflectors]:
            raise ValueError(
                f"recipe {incomplete_recipes[0]} lists no reflectors of its reference wheel"
            )
        return self


def load_config(path: Path) -> Config:
    return read_toml(path, TypeAdapter(Config))
