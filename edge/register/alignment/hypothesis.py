"""One alignment hypothesis between two stretches: a Kalman filter of offset and scale."""

from __future__ import annotations

from typing import NamedTuple

from edge.register.alignment.confirmed_alignment import ConfirmedCorrespondence, get_depth

INITIAL_SCALE_STD = 0.015  # standard deviation of the scale ratio of two encoders
# Variance added per millimetre of travel: 30 mm of slip in 25 m, and 0.15% of scale in 100 m.
POSITION_PROCESS_NOISE, SCALE_PROCESS_NOISE = 30**2 / 25_000, 0.0015**2 / 100_000


class Correspondence(NamedTuple):
    """The positions of one feature in both stretches."""

    current_mm: float
    reference_mm: float
    previous: Correspondence | None  # linked list back to the last confirmed correspondence


class AlignmentHypothesis(NamedTuple):
    hypothesis_id: int  # constant from the first correspondence on
    current_mm: float  # position of the latest correspondence in the current stretch
    reference_mm: float  # filtered estimate of that position in the reference stretch
    measured_reference_mm: float  # position that the reference run measured
    scale: float  # negative if the runs went in opposite directions
    position_variance: float
    covariance: float
    scale_variance: float
    log_odds: float  # natural logarithm
    # the part of `log_odds` that a shift by whole rails would not give
    aperiodic_log_odds: float
    miss_count: int  # unmatched features since the latest correspondence
    last_correspondence: Correspondence | None  # None if all correspondences are confirmed
    # end of the path of confirmed correspondences that this hypothesis continues
    last_confirmed: ConfirmedCorrespondence | None

    @staticmethod
    def from_correspondence(
        hypothesis_id: int,
        correspondence: Correspondence,
        direction_sign: int,
        variance: float,
        log_odds: float,
        aperiodic_log_odds: float,
        last_confirmed: ConfirmedCorrespondence | None,
    ) -> AlignmentHypothesis:
        return AlignmentHypothesis(
            hypothesis_id,
            correspondence.current_mm,
            correspondence.reference_mm,
            correspondence.reference_mm,
            direction_sign,
            variance,
            0,
            INITIAL_SCALE_STD**2,
            log_odds,
            aperiodic_log_odds,
            0,
            correspondence,
            last_confirmed,
        )

    def confirm_correspondences(self) -> AlignmentHypothesis:
        """Return this hypothesis with its unconfirmed correspondences appended to its path."""
        unconfirmed, correspondence, node = [], self.last_correspondence, self.last_confirmed
        while correspondence:
            unconfirmed.append(correspondence)
            correspondence = correspondence.previous
        for current_mm, reference_mm, _ in reversed(unconfirmed):
            node = ConfirmedCorrespondence(
                current_mm, reference_mm, self.scale, self.hypothesis_id, node, get_depth(node) + 1
            )
        return self._replace(last_correspondence=None, last_confirmed=node)

    def predict_position(self, position_mm: float) -> tuple[float, float]:
        """Return the predicted reference position for `position_mm`, and its variance in mm²."""
        distance_mm = position_mm - self.current_mm
        variance = self.position_variance + distance_mm * (
            2 * self.covariance + distance_mm * self.scale_variance
        )
        variance += abs(distance_mm) * (
            POSITION_PROCESS_NOISE + SCALE_PROCESS_NOISE * distance_mm**2 / 3
        )
        return self.reference_mm + self.scale * distance_mm, variance

    def update_state(
        self,
        current_mm: float,
        reference_mm: float,
        measurement_variance: float,
        log_likelihood_ratio: float,
        aperiodic_log_likelihood_ratio: float,
    ) -> AlignmentHypothesis:
        distance_mm = current_mm - self.current_mm
        predicted_mm, variance = self.predict_position(current_mm)
        covariance = self.covariance + distance_mm * (
            self.scale_variance + SCALE_PROCESS_NOISE * abs(distance_mm) / 2
        )
        scale_variance = self.scale_variance + SCALE_PROCESS_NOISE * abs(distance_mm)
        innovation_variance, innovation_mm = (
            variance + measurement_variance,
            reference_mm - predicted_mm,
        )
        return AlignmentHypothesis(
            self.hypothesis_id,
            current_mm,
            predicted_mm + innovation_mm * variance / innovation_variance,
            reference_mm,
            self.scale + innovation_mm * covariance / innovation_variance,
            variance * measurement_variance / innovation_variance,
            covariance * measurement_variance / innovation_variance,
            scale_variance - covariance**2 / innovation_variance,
            self.log_odds + log_likelihood_ratio,
            self.aperiodic_log_odds + aperiodic_log_likelihood_ratio,
            0,
            Correspondence(current_mm, reference_mm, self.last_correspondence),
            self.last_confirmed,
        )
