"""Runs the daemon's pipeline over files."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

from edge.bundle.archive import Bundle, load_built_in_bundle
from edge.bundle.compatibility import check_compatibility
from edge.bundle.detector import BackendChoice, BundleDetector, has_gpu, open_detector
from edge.core.errors import InputError
from edge.core.events import Event
from edge.core.messages import ImageFrame, Message
from edge.core.model_spec import Task
from edge.core.protocols import Detector
from edge.engine.onnx_engine import SMALL_GRAPH_BYTES
from edge.files.images import is_image, list_image_files, read_images
from edge.files.reader import read_file
from edge.link.profile import Profile, RailProfile, WheelProfile, load_profile
from edge.rail.detection.image_input import check_readable
from edge.rail.scan import scan_rail

if TYPE_CHECKING:
    from edge.app.wheel_file_scanner import WheelScanner
    from edge.wheel.recipe import Recipe


class DetectorSelector(Protocol):
    def __call__(self, profile: Profile, is_image_input: bool = False) -> Detector:
        """Return the detector for an instrument's probe data, or for its image files."""


class DetectorCache:
    """Opens the given bundle or each task's built-in one, and keeps it open between files."""

    def __init__(self, bundle: Bundle | None, backend: BackendChoice) -> None:
        self._bundle, self._backend = bundle, backend
        self._detectors: dict[Task, BundleDetector] = {}
        self.latest_detector: BundleDetector | None = None

    @property
    def is_lightweight(self) -> bool:
        """Whether the engine is small enough to run one CPU instance per core."""
        on_cpu = self._backend == "cpu" or (self._backend == "auto" and not has_gpu())
        members = self._bundle.archive.infolist() if self._bundle else []
        return on_cpu and all(member.file_size < SMALL_GRAPH_BYTES for member in members)

    def select_detector(self, profile: Profile, is_image_input: bool = False) -> BundleDetector:
        cached = self._detectors.get(profile.task)
        bundle = cached.bundle if cached else self._bundle or load_built_in_bundle(profile.task)
        check_compatibility(
            bundle, profile, is_image_input and bundle.manifest.spec.rendering != "rail-1"
        )
        self.latest_detector = self._detectors[profile.task] = cached or open_detector(
            bundle, self._backend
        )
        return self.latest_detector

    def create_scanner(
        self, profile: Profile | None, recipe: Recipe | None, reference: Path | None
    ) -> Scanner:
        image_task = self._bundle.manifest.spec.task if self._bundle else None
        return Scanner(self.select_detector, profile, recipe, reference, image_task)

    def close(self) -> None:
        for detector in self._detectors.values():
            detector.close()


class Scanner:
    """Selects the reader and the instrument profile for each file."""

    def __init__(
        self,
        select_detector: DetectorSelector,
        profile: Profile | None,
        recipe: Recipe | None = None,
        reference: Path | None = None,
        image_task: Task | None = None,
    ) -> None:
        """With no `profile` or `image_task`, assume rail for an image and wheel for a directory."""
        self._select_detector, self._profile = select_detector, profile
        self._recipe, self._reference, self._image_task = recipe, reference, image_task

    @cached_property
    def _wheel_scanner(self) -> WheelScanner:
        from edge.app.wheel_file_scanner import WheelScanner

        return WheelScanner(self._profile, self._select_detector, self._recipe, self._reference)

    def __call__(self, path: Path) -> Iterator[Event]:
        if path.is_dir() or is_image(path):
            return self._scan_images(path)
        if path.suffix.lower() == ".nde":
            return self._wheel_scanner.scan_nde(path)
        return self.inspect_messages(*read_file(path, self._profile))

    def inspect_messages(self, profile: Profile, messages: Iterable[Message]) -> Iterator[Event]:
        if isinstance(profile, RailProfile):
            return scan_rail(messages, profile, self._select_detector(profile))
        return self._wheel_scanner.scan_recording(messages, profile)

    def _scan_images(self, path: Path) -> Iterator[Event]:
        """Treat rail images as consecutive track sections, and wheel images as channels."""
        files = list_image_files(path) if path.is_dir() else [path]
        if not files:
            raise InputError(f"{path}: the directory contains no images")
        is_wheel = self._image_task == "wheel" if self._image_task else path.is_dir()
        profile = self._profile or load_profile("paut120" if is_wheel else "egt60")
        if isinstance(profile, WheelProfile):
            return self._wheel_scanner.scan_images(path, files, profile)
        detector = self._select_detector(profile, is_image_input=True)

        def iter_image_frames() -> Iterator[ImageFrame]:
            for file, pixels in zip(files, read_images(files), strict=True):
                check_readable(pixels, detector.spec, file)
                yield ImageFrame(file.name, pixels)

        return scan_rail(iter_image_frames(), profile, detector, image_files=True)
