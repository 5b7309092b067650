"""Selects the startup engine, swaps engines, and falls back when an engine fails."""

from __future__ import annotations

import logging
import math
import threading
import time
from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass

from edge.bundle.detector import BundleDetector, has_gpu
from edge.bundle.slots import Slot
from edge.core.array_types import Pixels
from edge.core.boxes import Boxes
from edge.core.errors import EngineError, InputError, format_error
from edge.core.events import Event, SystemChanged
from edge.core.faults import Fault, FaultCode
from edge.core.model_spec import ModelSpec
from edge.core.postprocessing import Postprocessing
from edge.daemon.engine_loader import EngineLoader, LoadedEngine
from edge.daemon.settings import Settings
from edge.daemon.systemd import notify_systemd

MAX_GPU_ATTEMPTS = 3
GPU_POLL_S, GPU_RETRY_S = 1.0, 30.0
# The process restarts if the GPU has failed for this long and there is no CPU fallback.
GPU_FAILURE_TIMEOUT_S = 30.0
ENGINE_LOAD_ERRORS = (InputError, EngineError, OSError)
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class EngineSwapRequest:
    engine: LoadedEngine
    future: Future[None]


class EngineSupervisor:
    """The pipeline's detector. Only `request_swap` and `retry_gpu` are for other threads."""

    def __init__(self, settings: Settings) -> None:
        self.loader, self._backend = EngineLoader(settings), settings.backend
        self._should_use_gpu = self.loader.should_use_gpu
        self.change_events: list[Event] = []
        self.swap_requests: deque[EngineSwapRequest] = deque()
        self._engine_fault: Fault | None = None
        self._fallback_fault: Fault | None = None
        self._failing_since_s, self._batch_size, self._gpu_attempts_left = math.inf, 1, 0
        self._pending_rollback_slot: Slot | None = None
        slots, canary = self.loader.slots, self.loader.canary
        repair_message = "; ".join(
            filter(
                None,
                (slots.repair_table(), canary.repair_record(slots.read_table().active.bundle)),
            )
        )
        self._corruption_fault = (
            Fault(FaultCode.DAMAGED_FILE, repair_message) if repair_message else None
        )
        self._load_initial_engine()

    def _load_initial_engine(self) -> None:
        """Load the active bundle, or else the previous one, or else the built-in one."""
        canary, active = self.loader.canary, self.loader.slots.read_table().active
        has_crashed = canary.has_crashed(active.bundle)
        canary.mark_running(active.bundle)
        error_messages: list[str] = []
        for slot in (
            [*self._list_fallback_slots(active), active]
            if has_crashed
            else [active, *self._list_fallback_slots(active)]
        ):
            if detector := self._try_load_slot(slot, error_messages):
                break
        else:
            canary.mark_stopped()
            raise EngineError(error_messages[0])
        self.detector, self._slot = detector, slot
        if self.is_on_fallback:
            self._gpu_attempts_left = MAX_GPU_ATTEMPTS
        if slot != active and has_crashed:
            self._roll_back_bundle(slot)
            self._record_change(
                "rolled back by itself: the daemon hung or crashed with the new bundle"
            )
        elif slot != active:
            canary.mark_stopped()
            self._fallback_fault = Fault(FaultCode.OTHER_BUNDLE, error_messages[0])
            self._record_change(f"started on a fallback: {error_messages[0]}")
        elif self.is_on_fallback:
            reason = (
                "its plan is not built yet, or it does not work" if has_gpu() else "none is there"
            )
            self._record_change(
                f"started without the GPU: {error_messages[0] if error_messages else reason}"
            )

    def _list_fallback_slots(self, failed_slot: Slot) -> list[Slot]:
        slots = dict.fromkeys((self.loader.slots.read_table().previous or Slot(), Slot()))
        return [slot for slot in slots if slot.bundle != failed_slot.bundle]

    def _try_load_slot(self, slot: Slot, error_messages: list[str]) -> BundleDetector | None:
        """Return a detector for `slot`, or None; append each load error to `error_messages`.

        Startup waits for a TensorRT plan to be built only if the CPU engine cannot be loaded.
        """
        for choice in dict.fromkeys((self._backend, "cpu")):
            try:
                return self.loader.load_slot(slot, choice)
            except EngineError as error:
                error_messages.append(format_error(error))
            except (InputError, OSError) as error:
                error_messages.append(format_error(error))
                return None
        if self._should_use_gpu:
            with suppress(*ENGINE_LOAD_ERRORS):
                return self.loader.prepare_gpu_engine(slot).detector
        return None

    def _roll_back_bundle(self, fallback: Slot) -> None:
        """Persist the rollback to `fallback`. A failed write is retried at each heartbeat."""
        self._pending_rollback_slot = fallback
        with suppress(OSError):
            self.loader.roll_back_bundle(fallback)
            self._pending_rollback_slot = None

    @property
    def spec(self) -> ModelSpec:
        return self.detector.spec

    @property
    def bundle_id(self) -> str:
        return self.detector.bundle_id

    @property
    def threshold(self) -> float:
        return self.detector.threshold

    @property
    def postprocessing(self) -> Postprocessing:
        return self.detector.postprocessing

    @property
    def is_on_fallback(self) -> bool:
        return self._should_use_gpu and self.detector.graph.backend == "cpu"

    def get_faults(self) -> list[Fault]:
        """Return the current faults, or raise EngineError if the process must be restarted."""
        if self._pending_rollback_slot:
            self._roll_back_bundle(self._pending_rollback_slot)
        is_stuck = (
            time.monotonic() - self._failing_since_s > GPU_FAILURE_TIMEOUT_S
            and not self._gpu_attempts_left
        )
        if self._engine_fault and is_stuck and self.detector.graph.backend != "cpu":
            raise EngineError(str(self._engine_fault))
        return [
            fault
            for fault in (self._engine_fault, self._fallback_fault, self._corruption_fault)
            if fault
        ]

    def _record_change(self, text: str) -> None:
        log.warning("%s: now %s on %s", text, self.bundle_id, self.detector.name)
        change = SystemChanged(text=f"{text}; now on {self.detector.name}", bundle=self.bundle_id)
        self.change_events.append(change)

    def request_swap(self, engine: LoadedEngine) -> Future[None]:
        future: Future[None] = Future()
        future.set_running_or_notify_cancel()
        self.swap_requests.append(EngineSwapRequest(engine, future))
        return future

    def activate_engine(self, engine: LoadedEngine) -> None:
        if engine.reason != "the GPU took over":
            try:
                self.loader.install_engine(engine)
            except OSError:
                engine.detector.close()
                raise
            self.loader.canary.mark_running(engine.slot.bundle)
            self._slot, self._fallback_fault, self._pending_rollback_slot = engine.slot, None, None
        elif engine.slot != self._slot:  # A flash has replaced this slot in the meantime.
            engine.detector.close()
            return
        self._gpu_attempts_left = 0
        self._set_detector(engine.detector, engine.reason)

    def _set_detector(self, detector: BundleDetector, reason: str) -> None:
        self._close_detector()
        self.detector, self._batch_size = detector, 1
        self._engine_fault, self._failing_since_s = None, math.inf
        self._record_change(reason)

    def retry_gpu(self, stop_event: threading.Event) -> None:
        """While on the CPU fallback, poll for the GPU driver, build the plan and request a swap."""
        while not stop_event.wait(GPU_POLL_S):
            if not (self._gpu_attempts_left and has_gpu()):
                continue
            try:
                self.request_swap(self.loader.prepare_gpu_engine(self._slot)).result()
            except ENGINE_LOAD_ERRORS as error:
                log.warning("the GPU cannot take over: %s", format_error(error))
                self._gpu_attempts_left = max(0, self._gpu_attempts_left - 1)
                stop_event.wait(GPU_RETRY_S)

    def detect_boxes(self, images: Sequence[Pixels], min_score: float | None = None) -> list[Boxes]:
        """Detect in batches of about 1 s, so that the watchdog does not kill a slow engine."""
        detections: list[Boxes] = []
        while len(batch := images[len(detections) : len(detections) + self._batch_size]):
            start_s = time.monotonic()
            detections += self._detect_with_recovery(batch, min_score)
            s_per_image = max(time.monotonic() - start_s, 1e-6) / len(batch)
            self._batch_size = math.ceil(1 / s_per_image)
            if len(detections) < len(images):
                notify_systemd("WATCHDOG=1")
        return detections

    def _detect_with_recovery(
        self, images: Sequence[Pixels], min_score: float | None
    ) -> list[Boxes]:
        while True:
            try:
                detections = self.detector.detect_boxes(
                    images, min_score and min(min_score, self.threshold)
                )
            except EngineError as error:
                self._engine_fault = Fault(FaultCode.ENGINE, format_error(error))
                self._failing_since_s = min(self._failing_since_s, time.monotonic())
                if self._try_recover(self._engine_fault):
                    continue
                raise
            self._engine_fault, self._failing_since_s = None, math.inf
            self.loader.canary.record_inferences(self._slot.bundle, len(images))
            return detections

    def _try_recover(self, fault: Fault) -> bool:
        """Roll back a canary bundle, or else fall back from GPU to CPU. Return True on success."""
        if self.loader.canary.is_canary(self._slot.bundle) and (
            fallback := self._find_fallback_slot()
        ):
            self._roll_back_bundle(fallback)
            self._slot, reason = fallback, f"rolled back by itself: {fault}"
            self._gpu_attempts_left = MAX_GPU_ATTEMPTS if self._should_use_gpu else 0
        elif self.detector.graph.backend != "cpu":
            reason = f"fell back: {fault}"
        else:
            return False
        try:
            self._set_detector(self.loader.load_slot(self._slot, "cpu"), reason)
        except ENGINE_LOAD_ERRORS as error:
            log.error("loading the CPU fallback failed: %s", format_error(error))
            return False
        return True

    def _find_fallback_slot(self) -> Slot | None:
        for slot in self._list_fallback_slots(self._slot):
            with suppress(InputError, OSError):
                self.loader.slots.open(slot)
                return slot
        return None

    def _close_detector(self) -> None:
        try:
            self.detector.close()
        except EngineError as error:
            log.warning("closing the previous engine failed: %s", format_error(error))

    def __enter__(self) -> EngineSupervisor:
        return self

    def __exit__(self, exception_type: type[BaseException] | None, *_: object) -> None:
        """Close the engine. A normal stop or a configuration error is not a canary crash."""
        self._close_detector()
        if self._pending_rollback_slot:
            self._roll_back_bundle(self._pending_rollback_slot)
        elif exception_type is None or issubclass(exception_type, InputError | OSError):
            self.loader.canary.mark_stopped()
