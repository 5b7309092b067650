"""One flaw as observed in one run."""

from __future__ import annotations

from dataclasses import dataclass, field

from edge.core.events import RailAlarm, RailFinding, Sighting, get_severity_rank
from edge.core.rail_classes import BACK_WALL_LOSS, LONG_CRACKS, UNEXPLAINED_ECHO
from edge.core.rail_matching import FlawRegion

CONTINUOUS_CLASSES = (*LONG_CRACKS, BACK_WALL_LOSS, UNEXPLAINED_ECHO)


@dataclass(eq=False)
class Observation:
    findings: list[RailFinding]  # in event order
    from_mm: float
    to_mm: float
    # The most severe alarm, or else the first indication.
    primary_finding: RailFinding = field(init=False)

    def __post_init__(self) -> None:
        self.primary_finding = self.findings[0]

    @staticmethod
    def from_finding(finding: RailFinding) -> Observation:
        half_length_mm = (finding.extent_mm or 0) / 2
        return Observation(
            [finding], finding.position_mm - half_length_mm, finding.position_mm + half_length_mm
        )

    @property
    def centre_mm(self) -> float:
        return (self.from_mm + self.to_mm) / 2

    @property
    def extent_mm(self) -> float:
        return self.to_mm - self.from_mm

    @property
    def rail(self) -> int:
        return self.primary_finding.rail or 0

    @property
    def has_alarm(self) -> bool:
        return isinstance(self.primary_finding, RailAlarm)

    @property
    def is_continuous(self) -> bool:
        """Whether this observation may be one fragment of a longer flaw."""
        return self.primary_finding.class_ in CONTINUOUS_CLASSES

    @property
    def region(self) -> FlawRegion:
        finding = self.primary_finding
        return FlawRegion(
            finding.class_, self.from_mm, self.to_mm, finding.depth_mm, self.is_continuous
        )

    def add_finding(self, finding: RailFinding) -> None:
        self.findings.append(finding)
        self.extend_interval(finding)
        self._select_primary_finding()

    def replace_finding(self, finding: RailFinding) -> None:
        self.findings = [
            finding if existing.id == finding.id else existing for existing in self.findings
        ]
        self._select_primary_finding()

    def _select_primary_finding(self) -> None:
        self.primary_finding = max(
            self.findings,
            key=lambda finding: (
                isinstance(finding, RailAlarm),
                get_severity_rank(finding.severity),
            ),
        )

    def extend_interval(self, detection: RailFinding | Sighting) -> None:
        if self.is_continuous and detection.extent_mm:
            self.from_mm = min(self.from_mm, detection.position_mm - detection.extent_mm / 2)
            self.to_mm = max(self.to_mm, detection.position_mm + detection.extent_mm / 2)


def is_back_wall_loss(observation: Observation) -> bool:
    """Coupling loss also removes the back wall, so across runs a loss never matches a crack."""
    return observation.primary_finding.class_ == BACK_WALL_LOSS
