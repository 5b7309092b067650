"""Online alignment of a stretch to an earlier one with a multi-hypothesis Kalman filter.

Each joint, weld or flaw that may match a feature of the earlier stretch starts a hypothesis. Its
odds rise with each further feature at the predicted position, and fall with each miss. Posts, named
marks and GNSS fixes give coarse position priors. A hypothesis is confirmed once it is 200 times as
likely as any other and as the null hypothesis that none is correct. Only then are its
correspondences used. Confirmation is provisional, because two different flaws that are a whole
number of rails apart can reach those odds: later evidence for another one retracts it.

Evenly spaced joints match equally well after a shift by a whole rail. They keep a hypothesis
accurate, but confirmation needs aperiodic evidence.
"""

from __future__ import annotations

import math
from bisect import insort
from collections.abc import Iterator
from functools import reduce
from itertools import count
from typing import NamedTuple

from edge.core.events import Landmark
from edge.core.rail_classes import JOINT, MARK
from edge.core.run_config import RunConfig
from edge.rail.position.km_posts import ENCODER_DRIFT
from edge.register.alignment.confirmed_alignment import ConfirmedAlignment, find_common_ancestor
from edge.register.alignment.feature_index import (
    FeatureIndex,
    IndexedFeature,
    SearchRange,
    get_feature_kind,
    get_mark_key,
)
from edge.register.alignment.hypothesis import AlignmentHypothesis, Correspondence
from edge.register.alignment.segment_map import (
    AlignmentFeature,
    get_feature_event,
    get_feature_position_mm,
)
from edge.register.observations import Observation

# All log odds are natural logarithms.
CONFIRMATION_LOG_ODDS, MIN_APERIODIC_LOG_ODDS = math.log(200), 3.0
# A confirmed correspondence is retracted while a hypothesis without it is within these log odds of
# the best one. They are below CONFIRMATION_LOG_ODDS for hysteresis: one miss retracts nothing.
RETRACTION_LOG_ODDS = math.log(20)
# Log odds against a confirmed hypothesis ending at a feature, as it does after encoder slip.
DISCONTINUITY_LOG_ODDS = 12.0
PRUNING_LOG_ODDS = DISCONTINUITY_LOG_ODDS + 6
VALIDATION_GATE_SIGMAS = 4.0  # standard deviations
MIN_FLAW_LOG_LIKELIHOOD_RATIO, MAX_JOINT_FLAW_LOG_LIKELIHOOD_RATIO = 2.0, 2.0
# Features closer than this are correlated, and count as one piece of evidence.
COLOCATION_DISTANCE_MM = 1000.0
LANDMARK_POSITION_STD_MM, FLAW_POSITION_STD_MM = 25.0, 20.0
# The probability that the earlier run also detected the feature.
(
    JOINT_DETECTION_PROBABILITY,
    WELD_DETECTION_PROBABILITY,
    ALARM_DETECTION_PROBABILITY,
    INDICATION_DETECTION_PROBABILITY,
) = 0.8, 0.5, 0.5, 0.2
# The radius of the prior from a mark or a GNSS fix, and the log odds against a hypothesis outside
# that radius.
MARK_PRIOR_RADIUS_MM, MARK_PRIOR_LOG_ODDS, GNSS_PRIOR_RADIUS_MM, GNSS_PRIOR_LOG_ODDS = (
    8000.0,
    7.0,
    15_000.0,
    3.0,
)
MIN_GNSS_FIX_SPACING_MM = 100_000.0  # Closer fixes have correlated errors.
REACQUISITION_MISS_COUNT = 2
MAX_HYPOTHESES = 200


class _PositionPrior(NamedTuple):
    current_mm: float
    reference_mm: float
    radius_mm: float
    log_odds: float

    def get_search_range(self, position_mm: float, direction_sign: int) -> SearchRange:
        distance_mm = position_mm - self.current_mm
        return SearchRange(
            self.reference_mm + direction_sign * distance_mm,
            self.radius_mm + ENCODER_DRIFT * abs(distance_mm),
        )


def _get_detection_probability(feature: AlignmentFeature) -> float:
    if isinstance(feature, Observation):
        return (
            ALARM_DETECTION_PROBABILITY if feature.has_alarm else INDICATION_DETECTION_PROBABILITY
        )
    return JOINT_DETECTION_PROBABILITY if feature.class_ == JOINT else WELD_DETECTION_PROBABILITY


def _get_measurement_variance(feature: AlignmentFeature) -> float:
    """Return the variance of the feature's position between two runs, in mm²."""
    if isinstance(feature, Observation):
        return (FLAW_POSITION_STD_MM + feature.extent_mm / 4) ** 2
    return LANDMARK_POSITION_STD_MM**2


class MultiHypothesisKalmanAligner:
    def __init__(
        self, run_config: RunConfig, feature_index: FeatureIndex, direction_sign: int
    ) -> None:
        """`direction_sign` is 1 if both runs went in the same direction, and otherwise -1."""
        self.feature_index, self.direction_sign = feature_index, direction_sign
        self.reference_rails = {
            rail: feature_index.map_rail(run_config, rail, direction_sign) for rail in (0, 1)
        }
        self._alignment = ConfirmedAlignment()
        self.current_to_reference = self._alignment.current_to_reference
        self.reference_to_current = self._alignment.reference_to_current
        self.reference_to_current.landmark_positions_mm = sorted(
            landmark.position_mm for landmark in feature_index.segment_map.landmarks
        )
        self._hypotheses: list[AlignmentHypothesis] = []
        self._null_log_odds = 0.0
        # The (position_mm, log likelihood) of misses that may lie outside the reference stretch.
        self._deferred_misses: list[tuple[float, float]] = []
        self._prior: _PositionPrior | None = None
        self._hypothesis_ids = count()
        self._is_locked = False

    @property
    def retraction_count(self) -> int:
        return self._alignment.retraction_count

    def process_feature(
        self, feature: AlignmentFeature, chainage_range: SearchRange | None
    ) -> None:
        segment_map, position_mm = self.feature_index.segment_map, get_feature_position_mm(feature)
        half_length_mm = (segment_map.max_position_mm - segment_map.min_position_mm) / 2
        coarse_range = chainage_range or SearchRange(
            segment_map.min_position_mm + half_length_mm, half_length_mm + MIN_GNSS_FIX_SPACING_MM
        )
        if prior := self._derive_prior(feature):
            self._apply_prior(prior, coarse_range)
        rail = self.reference_rails[get_feature_event(feature).rail or 0]
        if rail is not None and get_feature_kind(feature):
            if isinstance(feature, Landmark):
                insort(self.current_to_reference.landmark_positions_mm, position_mm)
            hypotheses = [
                updated
                for hypothesis in self._hypotheses
                for updated in self._update_hypothesis(hypothesis, rail, feature)
            ]
            if not self._is_locked and (isinstance(feature, Landmark) or feature.has_alarm):
                hypotheses += self._spawn_hypotheses(rail, feature, coarse_range)
            self._hypotheses = hypotheses
            self._update_null_hypothesis(
                position_mm, math.log(1 - _get_detection_probability(feature)), coarse_range
            )
        self._prune_and_confirm()

    def _is_inside_reference(self, search_range: SearchRange) -> bool:
        segment_map, (centre_mm, radius_mm) = self.feature_index.segment_map, search_range
        return (
            segment_map.min_position_mm + radius_mm
            <= centre_mm
            <= segment_map.max_position_mm - radius_mm
        )

    def _update_null_hypothesis(
        self, position_mm: float, miss_log_likelihood: float, coarse_range: SearchRange
    ) -> None:
        """Count a miss against the null hypothesis, if the reference run covered this position."""
        if self._is_inside_reference(coarse_range) or (
            self._prior
            and self._is_inside_reference(
                self._prior.get_search_range(position_mm, self.direction_sign)
            )
        ):
            self._null_log_odds += miss_log_likelihood
        elif not self._prior:
            self._deferred_misses.append((position_mm, miss_log_likelihood))

    def _derive_prior(self, feature: AlignmentFeature) -> _PositionPrior | None:
        event = get_feature_event(feature)
        if isinstance(event, Landmark) and event.class_ == MARK:
            reference_mm = self.feature_index.mark_positions_mm.get(get_mark_key(event))
            if reference_mm is None or event.unsure:
                return None
            return _PositionPrior(
                event.position_mm, reference_mm, MARK_PRIOR_RADIUS_MM, MARK_PRIOR_LOG_ODDS
            )
        if (
            self._prior
            and abs(event.position_mm - self._prior.current_mm) < MIN_GNSS_FIX_SPACING_MM
        ):
            return None
        reference_mm = self.feature_index.locate_gnss_fix(event)
        return (
            None
            if reference_mm is None
            else _PositionPrior(
                event.position_mm, reference_mm, GNSS_PRIOR_RADIUS_MM, GNSS_PRIOR_LOG_ODDS
            )
        )

    def _apply_prior(self, prior: _PositionPrior, coarse_range: SearchRange) -> None:
        previous_range = (
            self._prior.get_search_range(prior.current_mm, self.direction_sign)
            if self._prior
            else coarse_range
        )
        narrowing_log_odds = max(
            0, math.log(min(previous_range.radius_mm, coarse_range.radius_mm) / prior.radius_mm)
        )
        for index, hypothesis in enumerate(self._hypotheses):
            predicted_mm, variance = hypothesis.predict_position(prior.current_mm)
            if abs(predicted_mm - prior.reference_mm) <= prior.radius_mm + 2 * math.sqrt(variance):
                hypothesis = hypothesis._replace(
                    log_odds=hypothesis.log_odds + narrowing_log_odds,
                    aperiodic_log_odds=hypothesis.aperiodic_log_odds + prior.log_odds,
                )
            else:
                hypothesis = hypothesis._replace(log_odds=hypothesis.log_odds - prior.log_odds)
            self._hypotheses[index] = hypothesis
        for position_mm, miss_log_likelihood in self._deferred_misses:
            if self._is_inside_reference(prior.get_search_range(position_mm, self.direction_sign)):
                self._null_log_odds += miss_log_likelihood
        self._prior, self._deferred_misses = prior, []

    def _update_hypothesis(
        self, hypothesis: AlignmentHypothesis, rail: int, feature: AlignmentFeature
    ) -> list[AlignmentHypothesis]:
        segment_map, position_mm = self.feature_index.segment_map, get_feature_position_mm(feature)
        predicted_mm, variance = hypothesis.predict_position(position_mm)
        measurement_variance, detection_probability = (
            _get_measurement_variance(feature),
            _get_detection_probability(feature),
        )
        radius_mm = VALIDATION_GATE_SIGMAS * math.sqrt(variance + measurement_variance)
        if (
            not segment_map.min_position_mm - radius_mm
            <= predicted_mm
            <= segment_map.max_position_mm + radius_mm
        ):
            return [hypothesis]
        miss_log_likelihood, hypotheses = math.log(1 - detection_probability), []
        for candidate in self.feature_index.find_candidates(
            rail, feature, predicted_mm - radius_mm, predicted_mm + radius_mm
        ):
            residual_penalty = (
                (candidate.position_mm - predicted_mm) ** 2 / (variance + measurement_variance) / 2
            )
            spacing_mm = self.feature_index.get_mean_spacing_mm(
                rail, feature, candidate.position_mm
            )
            log_likelihood_ratio = (
                math.log(
                    detection_probability
                    * spacing_mm
                    / math.sqrt(math.tau * (variance + measurement_variance))
                )
                - residual_penalty
            )
            if log_likelihood_ratio < (
                MIN_FLAW_LOG_LIKELIHOOD_RATIO
                if isinstance(feature, Observation)
                else miss_log_likelihood
            ):
                continue
            if (
                self._is_periodic(candidate)
                or abs(position_mm - hypothesis.current_mm) < COLOCATION_DISTANCE_MM
            ):
                log_likelihood_ratio = min(
                    log_likelihood_ratio,
                    MAX_JOINT_FLAW_LOG_LIKELIHOOD_RATIO if isinstance(feature, Observation) else 0,
                )
            hypotheses.append(
                hypothesis.update_state(
                    position_mm,
                    candidate.position_mm,
                    measurement_variance,
                    log_likelihood_ratio,
                    max(log_likelihood_ratio, 0),
                )
            )
        return hypotheses or [
            hypothesis._replace(
                log_odds=hypothesis.log_odds + miss_log_likelihood,
                miss_count=hypothesis.miss_count + 1,
            )
        ]

    def _is_periodic(self, candidate: IndexedFeature) -> bool:
        from_below, from_above = candidate.is_periodic
        return from_below if self.direction_sign > 0 else from_above

    def _spawn_hypotheses(
        self, rail: int, feature: AlignmentFeature, coarse_range: SearchRange
    ) -> Iterator[AlignmentHypothesis]:
        position_mm, prior = get_feature_position_mm(feature), self._prior
        search_ranges = [(coarse_range, 0.0, 0.0)]
        if (
            prior
            and (prior_range := prior.get_search_range(position_mm, self.direction_sign)).radius_mm
            < coarse_range.radius_mm
        ):
            search_ranges = [
                (prior_range, 0.0, prior.log_odds),
                (coarse_range, prior.log_odds, 0.0),
            ]
        for (centre_mm, radius_mm), penalty, aperiodic_log_odds in search_ranges:
            candidates = self.feature_index.find_candidates(
                rail, feature, centre_mm - radius_mm, centre_mm + radius_mm
            )
            for candidate in candidates if len(candidates) <= MAX_HYPOTHESES else ():
                spacing_mm = self.feature_index.get_mean_spacing_mm(
                    rail, feature, candidate.position_mm
                )
                log_likelihood_ratio = math.log(
                    _get_detection_probability(feature) * spacing_mm / (2 * radius_mm)
                )
                correspondence, log_odds = (
                    Correspondence(position_mm, candidate.position_mm, None),
                    self._null_log_odds + log_likelihood_ratio - penalty,
                )
                yield AlignmentHypothesis.from_correspondence(
                    next(self._hypothesis_ids),
                    correspondence,
                    self.direction_sign,
                    _get_measurement_variance(feature),
                    log_odds,
                    aperiodic_log_odds,
                    # Encoder slip can explain a new offset, so earlier correspondences stay valid.
                    self._alignment.head,
                )

    def _prune_and_confirm(self) -> None:
        """Merge equal hypotheses, prune unlikely ones, and confirm or retract correspondences."""
        distinct: dict[tuple[float, float], AlignmentHypothesis] = {}
        for hypothesis in sorted(self._hypotheses, key=lambda hypothesis: -hypothesis.log_odds):
            distinct.setdefault(
                (hypothesis.current_mm, hypothesis.measured_reference_mm), hypothesis
            )
        if not (hypotheses := list(distinct.values())[:MAX_HYPOTHESES]):
            return
        best = hypotheses[0]
        self._null_log_odds = max(self._null_log_odds, best.log_odds - DISCONTINUITY_LOG_ODDS)
        self._hypotheses = hypotheses = [
            hypothesis
            for hypothesis in hypotheses
            if hypothesis.log_odds > max(best.log_odds, self._null_log_odds) - PRUNING_LOG_ODDS
        ]
        others = [hypothesis for hypothesis in hypotheses[1:] if _is_distinct(best, hypothesis)]
        runner_up_log_odds = max([self._null_log_odds, *(other.log_odds for other in others)])
        is_confirmed = (
            best.log_odds - runner_up_log_odds >= CONFIRMATION_LOG_ODDS
            and best.aperiodic_log_odds >= MIN_APERIODIC_LOG_ODDS
        )
        self._is_locked = is_confirmed and best.miss_count < REACQUISITION_MISS_COUNT
        if is_confirmed:
            hypotheses[0] = best = best.confirm_correspondences()
        self._alignment.set_head(
            reduce(
                find_common_ancestor,
                (
                    other.last_confirmed
                    for other in others
                    if best.log_odds - other.log_odds < RETRACTION_LOG_ODDS
                ),
                best.last_confirmed,
            )
        )


def _is_distinct(best: AlignmentHypothesis, other: AlignmentHypothesis) -> bool:
    predicted_mm, _ = other.predict_position(best.current_mm)
    return abs(predicted_mm - best.reference_mm) > COLOCATION_DISTANCE_MM
