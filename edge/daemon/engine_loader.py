"""Loads an engine from a slot, from a newly flashed bundle or from the previous bundle."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Literal

from edge.bundle.archive import BUILT_IN, unpack_bundle
from edge.bundle.canary import CanaryState
from edge.bundle.detector import BackendChoice, BundleDetector, has_gpu, open_detector
from edge.bundle.self_test import SelfTest, SelfTestResult, read_failures, run_self_test
from edge.bundle.slots import Slot, SlotStore
from edge.core.atomic_files import write_atomically
from edge.core.errors import EngineError, InputError
from edge.core.events import DetectionImage
from edge.daemon.settings import Settings
from edge.engine.device import is_installed_for_gpu
from edge.journal.reader import open_journal


@dataclass(frozen=True)
class LoadedEngine:
    """An engine that has passed its self-test on this device and can be activated."""

    slot: Slot
    detector: BundleDetector
    reason: Literal["flashed", "rolled back", "the GPU took over"]
    report: SelfTestResult = field(default_factory=SelfTestResult)

    def create_summary(self) -> dict[str, Any]:
        return {
            "bundle": self.detector.bundle_id,
            "engine": self.detector.name,
            "picture_ms": self.report.ms_per_image,
            "passed_over": self.report.skipped_graphs,
        }


class EngineLoader:
    """Prepares engines without affecting the active one.

    Only `load_slot` is fast enough for the pipeline thread.
    """

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        uses_image_input = bool(settings.link.folder)
        self.slots = SlotStore(settings.state, settings.keys, settings.instrument, uses_image_input)
        self.canary = CanaryState(self.slots.directory)

    @property
    def should_use_gpu(self) -> bool:
        if self._settings.backend == "auto":
            return has_gpu() or is_installed_for_gpu()
        return self._settings.backend == "tensorrt"

    def load_slot(self, slot: Slot, choice: BackendChoice) -> BundleDetector:
        """Load `slot`, skipping failed graphs and never building a plan, which can take minutes."""
        bundle, plan_directory = self.slots.open(slot), self.slots.plan_directory
        failures = read_failures(bundle, plan_directory)
        return open_detector(
            bundle, choice, plan_directory, slot.graph, allow_build=False, excluded=failures
        )

    def _load_after_self_test(
        self, slot: Slot, choice: BackendChoice, reference_images: Sequence[DetectionImage] = ()
    ) -> tuple[BundleDetector, SelfTestResult]:
        """Build and verify the TensorRT plans in child processes, then load the fastest graph.

        A plan that passed is rebuilt in this process only if the plan cache is not writable.
        """
        slots = self.slots
        if slot.bundle:
            self_test = SelfTest(
                slots.get_bundle_path(slot.bundle),
                slots.trust_store,
                choice,
                slots.plan_directory,
                reference_images,
            )
        else:
            path = BUILT_IN / f"{self._settings.instrument.task}.bundle"
            self_test = SelfTest(path, None, choice, slots.plan_directory, reference_images)
        result = run_self_test(self_test)
        passed_backend: BackendChoice = (
            "cpu" if result.fastest_graph.startswith("cpu") else "tensorrt"
        )
        detector = open_detector(
            slots.open(slot),
            passed_backend,
            slots.plan_directory,
            result.fastest_graph,
            excluded=result.skipped_graphs,
        )
        return detector, result

    def prepare_gpu_engine(self, slot: Slot) -> LoadedEngine:
        detector, result = self._load_after_self_test(slot, "tensorrt")
        return LoadedEngine(slot, detector, "the GPU took over", result)

    def prepare_flash(self, content: bytes, source: str) -> LoadedEngine:
        slots, settings = self.slots, self._settings
        bundle = slots.require_compatible(unpack_bundle(content, source, slots.trust_store))
        reference_images = []
        if settings.journal.exists():
            with open_journal(settings.journal) as journal:
                reference_images = journal.get_reference_detection_images()
        slots.remove_unused_bundles()
        write_atomically(slots.get_bundle_path(bundle.id), content)
        try:
            detector, result = self._load_after_self_test(
                Slot(bundle=bundle.id), settings.backend, reference_images
            )
        except EngineError:
            slots.remove_unused_bundles()
            raise
        return LoadedEngine(
            Slot(bundle=bundle.id, graph=result.fastest_graph), detector, "flashed", result
        )

    def prepare_rollback(self) -> LoadedEngine:
        if (previous := self.slots.read_table().previous) is None:
            raise InputError(
                "no previous bundle: this device has never been flashed, "
                "or its last bundle failed and was removed"
            )
        self.slots.open(previous)
        if self.should_use_gpu:
            with suppress(EngineError):
                return LoadedEngine(
                    previous, self.prepare_gpu_engine(previous).detector, "rolled back"
                )
        return LoadedEngine(previous, self.load_slot(previous, "cpu"), "rolled back")

    def install_engine(self, engine: LoadedEngine) -> None:
        """Make `engine` the startup engine atomically: a power cut leaves the old or the new."""
        if engine.reason == "flashed":
            self.canary.start_canary(engine.slot.bundle)
        self.slots.activate_slot(engine.slot)

    def roll_back_bundle(self, fallback: Slot) -> None:
        self.slots.reject_active_bundle(fallback)
        self.canary.finish_canary()

    def replace_offline(self, content: bytes | None, source: str) -> LoadedEngine:
        """Flash `content`, or roll back if it is None.

        A bundle that crashed is not retained as a rollback target.
        """
        table = self.slots.read_table()
        has_crashed = self.canary.has_crashed(table.active.bundle)
        if content is None:
            engine = self.prepare_rollback()
            if has_crashed:
                self.roll_back_bundle(engine.slot)
        else:
            if has_crashed:
                self.roll_back_bundle(table.previous or Slot())
            engine = self.prepare_flash(content, source)
        self.install_engine(engine)
        return engine
