"""The device's active and previous bundles. One atomic rename switches between them."""

from __future__ import annotations

import os
import re
from contextlib import suppress
from pathlib import Path
from typing import Literal

from pydantic import Field, ValidationError

from edge.bundle.archive import Bundle, load_built_in_bundle, open_bundle
from edge.bundle.compatibility import check_compatibility
from edge.bundle.keys import TrustStore
from edge.core.atomic_files import quarantine_file, write_atomically
from edge.core.toml_config import StrictModel
from edge.link.profile import Profile

BUNDLE_ID_PATTERN = r"[\w.-]+"


class Slot(StrictModel):
    # None selects the built-in bundle.
    bundle: str | None = Field(default=None, pattern=f"^{BUNDLE_ID_PATTERN}$")
    graph: str | None = None  # the fastest graph that passed the self-test on this device


class SlotTable(StrictModel):
    format: Literal[1] = 1
    active: Slot = Slot()
    previous: Slot | None = None


def _read_table_file(path: Path) -> SlotTable | None:
    try:
        return SlotTable.model_validate_json(path.read_bytes())
    except (OSError, ValidationError):
        return None


class SlotStore:
    """Stores the slot table with a backup copy, from which a corrupt table is restored."""

    def __init__(
        self, state_directory: Path, key_directory: Path, profile: Profile, has_image_input: bool
    ) -> None:
        self.directory, self.plan_directory, self.trust_store = (
            state_directory / "bundles",
            state_directory / "plans",
            TrustStore(key_directory),
        )
        self._profile, self._has_image_input = profile, has_image_input
        self._table_path, self._backup_path = (
            self.directory / "slots.json",
            self.directory / "slots.copy.json",
        )

    def read_table(self) -> SlotTable:
        if not (os.path.lexists(self._table_path) or os.path.lexists(self._backup_path)):
            return SlotTable()
        return (
            _read_table_file(self._table_path)
            or _read_table_file(self._backup_path)
            or self._rebuild_table()
        )

    def _rebuild_table(self) -> SlotTable:
        """Return a table whose slots are the two newest bundle files."""
        paths = sorted(self.directory.glob("*.bundle"), key=lambda path: -path.lstat().st_mtime)
        slots = [
            Slot(bundle=path.stem) for path in paths if re.fullmatch(BUNDLE_ID_PATTERN, path.stem)
        ]
        if not slots:
            return SlotTable()
        return SlotTable(active=slots[0], previous=slots[1] if len(slots) > 1 else Slot())

    def repair_table(self) -> str | None:
        """Quarantine and restore a corrupt table. Return a description, or None if it is intact."""
        if not os.path.lexists(self._table_path) or _read_table_file(self._table_path):
            return None
        table = self.read_table()
        try:
            quarantine_path = quarantine_file(self._table_path)
        except OSError as error:
            return f"{self._table_path.name}, which cannot be set aside ({error.strerror})"
        with suppress(OSError):
            self._write_table(table)
        return f"{self._table_path.name} is kept as {quarantine_path.name}"

    def _write_table(self, table: SlotTable) -> None:
        content = table.model_dump_json().encode()
        write_atomically(self._table_path, content)
        with suppress(OSError):
            write_atomically(self._backup_path, content)

    def get_bundle_path(self, bundle_id: str) -> Path:
        return self.directory / f"{bundle_id}.bundle"

    def require_compatible(self, bundle: Bundle) -> Bundle:
        check_compatibility(bundle, self._profile, self._has_image_input)
        return bundle

    def open(self, slot: Slot) -> Bundle:
        """Open a slot's bundle. Verifying on each call makes a key revocation take effect."""
        if slot.bundle is None:
            return self.require_compatible(load_built_in_bundle(self._profile.task))
        return self.require_compatible(
            open_bundle(self.get_bundle_path(slot.bundle), self.trust_store)
        )

    def activate_slot(self, slot: Slot) -> None:
        self.repair_table()
        table = self.read_table()
        previous = table.previous if slot.bundle == table.active.bundle else table.active
        self._write_table(SlotTable(active=slot, previous=previous))

    def reject_active_bundle(self, fallback: Slot) -> None:
        """Activate `fallback` and delete the failed bundle, so that no rollback restores it."""
        self._write_table(SlotTable(active=fallback, previous=Slot() if fallback.bundle else None))
        self.remove_unused_bundles()

    def remove_unused_bundles(self) -> None:
        """Remove the bundles that neither slot references, such as a rejected one."""
        table = self.read_table()
        referenced_ids = {slot.bundle for slot in (table.active, table.previous) if slot}
        for path in (*self.directory.glob("*.bundle"), *self.directory.glob(".*.part")):
            if path.stem not in referenced_ids:
                with suppress(OSError):
                    path.unlink()
