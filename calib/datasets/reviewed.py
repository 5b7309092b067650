"""Converts reviewed alarms to labelled images, for training on a railway's own track."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from functools import lru_cache

import numpy as np

from calib.samples import Sample
from edge.core.array_types import Floats
from edge.core.boxes import Boxes, compute_iou
from edge.core.events import DetectionImage, Finding, Indication, RailAlarm, RailFinding, Review
from edge.core.model_spec import ModelSpec
from edge.core.protocols import Detector
from edge.core.rail_classes import BACK_WALL_LOSS, BENIGN
from edge.journal.reader import JournalReader
from edge.journal.runs import AlarmRecord
from edge.rail.bscan.projection import COLUMN_MM, WINDOW_MM


def _list_findings(journal: JournalReader, run: str) -> list[RailFinding]:
    """Return the alarms of `run`, and those of its indications that have a review."""
    reviewed_ids = {review.of for review in journal.get_run_events(run, Review)}
    indications = [
        finding for finding in journal.get_run_events(run, Indication) if finding.id in reviewed_ids
    ]
    return [*journal.get_run_events(run, RailAlarm), *indications]


class ReviewedDataset:
    """Labelled samples from the reviewed findings in a journal.

    A confirmed finding, or a flaw that a reviewer marked, becomes a flaw box. A false finding gets
    no flaw box; in flawd's own rail rendering it is labelled benign.

    Boxes and landmarks are model-labelled: a review states only whether the flaw is real. An image
    is excluded if it contains another finding without a conclusive review.
    """

    def __init__(self, journal: JournalReader, detector: Detector) -> None:
        self._journal, self._detector, spec = journal, detector, detector.spec
        self._is_rail_rendering = spec.rendering == "rail-1"
        landmarks = spec.landmarks
        if self._is_rail_rendering and BENIGN not in landmarks:
            landmarks += (BENIGN,)
        self.spec: ModelSpec = spec.model_copy(
            update={"origin": "reviewed alarms", "landmarks": landmarks}
        )
        self._get_findings = lru_cache(4)(lambda run: _list_findings(journal, run))
        self.counts: Counter[str] = Counter()

    def _iter_visible_findings(
        self, alarm: Finding, detection: DetectionImage
    ) -> Iterator[tuple[Finding, Floats]]:
        """Yield `alarm` and each other finding in its image, with their boxes in that image."""
        yield alarm, np.array(detection.box)
        if not (self._is_rail_rendering and isinstance(alarm, RailFinding)):
            return
        for other in self._get_findings(alarm.run):
            offset_mm = other.position_mm - alarm.position_mm
            same_rail = (other.rail, other.stretch) == (alarm.rail, alarm.stretch)
            is_nearby = other.id != alarm.id and same_rail and abs(offset_mm) < WINDOW_MM
            if is_nearby and (other_detection := self._journal.get_detection_image(other.id)):
                centre_px = (detection.box[0] + detection.box[2]) / 2 + offset_mm / COLUMN_MM
                shift_px = centre_px - (other_detection.box[0] + other_detection.box[2]) / 2
                if 0 < centre_px < detection.image.shape[1]:
                    yield other, np.add(other_detection.box, (shift_px, 0, shift_px, 0))

    def _create_sample(self, alarm: Finding, detection: DetectionImage) -> Sample | None:
        spec, visible_findings = self.spec, list(self._iter_visible_findings(alarm, detection))
        (predictions,) = self._detector.detect_boxes([detection.image])
        is_flaw = predictions.label < len(spec.flaws)
        if (
            compute_iou(
                predictions.corners[is_flaw], np.array([box for _, box in visible_findings])
            ).max(1)
            == 0
        ).any():
            return None
        corners, labels = list(predictions.corners[~is_flaw]), list(predictions.label[~is_flaw])
        for finding, box in visible_findings:
            reviews = AlarmRecord.from_journal(self._journal, finding).reviews
            judgement = reviews[-1].judgement if reviews else None
            if judgement == "confirmed" and finding.class_ in spec.flaws:
                labels.append(spec.flaws.index(finding.class_))
            elif judgement != "false":
                return None
            elif self._is_rail_rendering and finding.class_ != BACK_WALL_LOSS:
                labels.append(spec.classes.index(BENIGN))
            else:
                continue
            corners.append(np.add(box, (-1, -1, 1, 1)))
        height, width, _ = detection.image.shape
        boxes = Boxes.from_ground_truth(
            np.reshape(corners, (-1, 4)).clip(0, (width, height) * 2), labels
        )
        return Sample.from_boxes(detection.image, boxes, f"run-{alarm.run}-alarm")

    def iter_samples(self) -> Iterator[Sample]:
        latest_reviews = {review.of: review for review in self._journal.get_events_by_type(Review)}
        for alarm_id, review in latest_reviews.items():
            alarm = self._journal.get_event(alarm_id, Finding)
            detection = self._journal.get_detection_image(alarm_id)
            if alarm and detection:
                sample = self._create_sample(alarm, detection)
                self.counts[review.judgement if sample else "left out"] += 1
                if sample:
                    yield sample
