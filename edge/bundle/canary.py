"""The canary period of a new bundle, persisted because a hang or crash ends the process."""

from __future__ import annotations

from contextlib import suppress
from pathlib import Path

from pydantic import ValidationError

from edge.core.atomic_files import quarantine_file, write_atomically
from edge.core.persistent_state import PersistentState

CANARY_IMAGE_COUNT = 20_000
SAVE_INTERVAL_IMAGES = 2000
BOOT_ID_PATH = Path("/proc/sys/kernel/random/boot_id")


class _CanaryRecord(PersistentState):
    bundle: str | None = None
    pictures_left: int = 0


class CanaryState:
    def __init__(self, directory: Path) -> None:
        self._path, self._record = directory / "probation.json", _CanaryRecord()
        # This marker exists while a daemon runs the bundle in the current boot. Removing a file
        # succeeds even on a full disk.
        self._running_marker = directory / f"running-{BOOT_ID_PATH.read_text().strip()}"
        self._is_damaged = False
        try:
            self._record = _CanaryRecord.model_validate_json(self._path.read_bytes())
        except (FileNotFoundError, NotADirectoryError):
            pass
        except (OSError, ValidationError):
            self._is_damaged = True

    def repair_record(self, active_bundle: str | None) -> str | None:
        """Quarantine an unreadable record, and restart the canary period of `active_bundle`.

        Return a description of the damage, or None if there is none.
        """
        if not self._is_damaged:
            return None
        self._is_damaged = False
        description = f"{self._path.name} is unreadable"
        with suppress(OSError):
            description += f", and is kept as {quarantine_file(self._path).name}"
        if active_bundle:
            self._save_record(_CanaryRecord(bundle=active_bundle, pictures_left=CANARY_IMAGE_COUNT))
        return description

    def _save_record(self, record: _CanaryRecord) -> None:
        """Persist `record`, ignoring disk errors so that the inspection continues."""
        if record != self._record:
            self._record = record
            with suppress(OSError):
                write_atomically(self._path, record.model_dump_json().encode())

    def is_canary(self, bundle: str | None) -> bool:
        return self._record.pictures_left > 0 and self._record.bundle == bundle

    def has_crashed(self, bundle: str | None) -> bool:
        """Return whether the canary crashed in this boot. A power loss changes the boot id."""
        return self.is_canary(bundle) and self._running_marker.exists()

    def start_canary(self, bundle: str | None) -> None:
        self.mark_stopped()
        self._save_record(_CanaryRecord(bundle=bundle, pictures_left=CANARY_IMAGE_COUNT))

    def mark_running(self, bundle: str | None) -> None:
        if not self.is_canary(bundle):
            self.mark_stopped()
            return
        with suppress(OSError):
            self._running_marker.touch()

    def record_inferences(self, bundle: str | None, image_count: int) -> None:
        if not self.is_canary(bundle):
            return
        previous_count = self._record.pictures_left
        updated_record = self._record.model_copy(
            update={"pictures_left": previous_count - image_count}
        )
        if updated_record.pictures_left <= 0:
            self.finish_canary()
        elif (
            updated_record.pictures_left // SAVE_INTERVAL_IMAGES
            < previous_count // SAVE_INTERVAL_IMAGES
        ):
            self._save_record(updated_record)
        else:
            self._record = updated_record

    def mark_stopped(self) -> None:
        with suppress(OSError):
            for marker in self._path.parent.glob("running-*"):
                marker.unlink()

    def finish_canary(self) -> None:
        self._save_record(_CanaryRecord())
        self.mark_stopped()
