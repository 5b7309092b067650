"""The tuned values that decide which echoes alarm, and when a wheel is not decidable.

They are not part of a recipe or of its digest, so a change does not invalidate a reference check.
The noise ceiling is the amplitude that a flaw-free wheel's grass and ringing rarely exceed.
A column is about 2 mm along the tread, and a row about 1 mm of depth.
"""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class InterfaceGateParameters:
    """Locking each A-scan to its entry echo."""

    edge_fraction: float = 0.3  # of an A-scan's maximum, at which its entry echo begins
    max_edge_level: int = 45  # so that a stronger flaw echo is not taken for the entry echo
    max_water_to_grass_ratio: float = 0.5  # water has no grain, so it scatters less than steel
    water_and_steel_offsets_mm: tuple[float, float] = (1.5, 30.0)  # before and after the edge
    history_columns: int = 4  # of the median that predicts the edge
    max_early_edge_mm: float = 1.0  # an edge further before the predicted one is interference
    edge_to_peak_mm: float = 0.7  # the entry echo's rise


@dataclass(frozen=True)
class RevolutionParameters:
    """Whether a scan covers the wheel's circumference and depth."""

    max_reverse_steps: int = 16  # a wheel rocks on its rollers; more is an encoder fault
    max_revolutions: float = 1.25  # a wheel may rotate this far to fill a gap
    max_diameter_deviation_mm: float = 200.0  # between a job and its recipe
    max_unscanned_mm: float = 15.0  # by which the holes' pitch may exceed the scanned length
    max_wear_fraction: float = 0.09  # by which it may fall short, up to half a pitch
    min_steel_range_fraction: float = 0.55  # the rest of the range may be water path


@dataclass(frozen=True)
class SignalParameters:
    """Coupling checks."""

    grass_depth_range_mm: tuple[float, float] = (24.0, 64.0)  # below the ringing
    back_wall_clearance_mm: float = 3.0  # keeps the back wall's flank out of the grass
    min_channel_grass_fraction: float = 0.2  # of the other channels', so independent of gain
    entry_echo_rows: int = 4  # that contain the entry echo's peak
    min_entry_to_grass_ratio: float = 3.0  # a coupled probe receives an entry echo
    min_patch_grass_fraction: float = 0.3  # of the channel's median; less is a dry patch
    dry_patch_columns: int = 3  # one beam width, which can hide a flaw
    min_overlap_mm: float = 40.0  # needed to correlate the second lap with the first


@dataclass(frozen=True)
class GrainParameters:
    """Detection of a stalled wheel and of repeated data, by the correlation of grain noise."""

    sampled_channel_count: int = 12  # sufficient to show how the wheel moves
    decorrelation_distance_mm: float = 14.0  # grain is independent beyond one beam width
    min_match_correlation: float = 0.5  # above it, two columns show the same steel
    min_loop_fraction: float = 0.25  # of a revolution that recurs at one lag, in looped data
    max_grain_to_mean_ratio: float = 1.8  # a higher sample is a reflector, and is masked
    reflector_flank_rows: int = 3  # masked on each side of a reflector
    min_spread_fraction: float = 0.25  # of the other channels'; less is a frozen channel
    spread_sample_columns: int = 48  # over which the spread is measured
    max_closure_lag_mm: float = 30.0  # between the same grain on two laps


@dataclass(frozen=True)
class NoiseFloorParameters:
    """The amplitudes that a flaw-free wheel would show."""

    sampled_columns: int = 128  # over which the quantiles are measured
    low_quantile: float = 0.06  # low enough to exclude a flaw under most of the tread
    high_quantile: float = 0.84  # one standard deviation above the median
    ceiling_spreads: float = 2.6  # above the median; grass exceeds that once in a hundred
    min_row_spread_ratio: float = 0.3  # to the grass's spread; ringing varies less
    max_row_spread_ratio: float = 1.15  # so that a long flaw cannot raise its own ceiling
    gate_jitter_mm: float = 0.15  # by which the interface gate may slip, besides one sample
    max_log_rise_per_row: float = 0.015  # time-corrected gain rises with depth
    max_ringing_ripple_ratio: float = 1.35  # by which decaying ringing may rise again
    max_ringing_to_median_ratio: float = 2.0  # to the median channel, where it saturates
    min_ringing_to_grass_ratio: float = 3.0  # a weaker row counts as grass
    max_median_to_low_ratio: float = 1.7  # more in the ringing is an echo under most of the tread
    reference_match_ratio: float = 1.3  # up to it, the reference wheel explains an amplitude
    reference_mismatch_ratio: float = 1.6  # above it, ringing counts as an echo
    min_unexplained_ratio: float = 1.4  # of an unexplained steady echo to the noise ceiling
    entry_end_fraction: float = 0.8  # of the entry echo's peak, at which it ends
    entry_rise_mm: float = 0.4  # from the entry echo's edge to that fraction
    dead_zone_ceiling_ratio: float = 2.0  # raises the ceiling on the entry echo's flank
    max_triggered_water_mm: float = 0.6  # with less water path, an A-scan starts at the surface
    slow_decay_ratio: float = 0.6  # from row to row, where ringing continues the entry echo
    short_pulse_half_length_mm: float = 1.3  # assumed then, so that depths err on the deep side


@dataclass(frozen=True)
class BackWallParameters:
    """Locating the back-wall echo, and detecting its loss."""

    depth_tolerance_mm: float = 3.5  # from the recipe's depth
    min_peak_ratio: float = 1.5  # to the noise ceiling
    max_flank_rows: int = 6  # of its rising flank, before the peak
    tail_half_rows: int = 3  # its echo extends twice this far behind the peak
    separate_echo_ratio: float = 1.4  # by which an earlier echo rises out of its flank
    loss_fraction: float = 0.25  # of its typical amplitude: a drop of 12 dB
    min_loss_length_mm: float = 10.0  # a shorter loss is tolerated
    shadow_margin_mm: float = 10.0  # around a known echo, whose shadow explains a loss


@dataclass(frozen=True)
class GainParameters:
    """Gain per channel, and its drop since the reference check."""

    max_channel_correction_db: float = 6.0  # limits the gain that is inferred from grass
    ringing_rows: int = 16  # they depend on the probe, not on the wheel
    min_ringing_to_grass_ratio: float = 2.0  # for a row to measure the gain
    min_compensated_drop_db: float = 1.5  # water and tread cause smaller differences
    grass_variation_db: float = 3.0  # by which one wheel's grass may lie under another's
    min_reference_to_noise_ratio: float = 2.5  # higher noise could hide a flaw of 0 dB
    max_common_drop_db: float = 5.0  # on all channels; more is untested
    max_channel_drop_db: float = 8.0  # on one channel, in addition to the common drop


@dataclass(frozen=True)
class InterferenceParameters:
    """Electrical bursts: simultaneous on many channels, and shorter than a beam width."""

    sampled_channel_count: int = 16  # sufficient, since a burst reaches all channels
    min_channel_fraction: float = 0.4  # on which a burst appears at once
    min_burst_ratio: float = 1.15  # to the noise ceiling
    behind_back_wall_ceiling_ratio: float = 1.8  # to the median, where there is no ceiling
    channel_skew_rows: int = 7  # the water path, and so a burst's row, differs between channels
    entry_zone_rows: int = 14  # a burst that ends here lay in the water on most channels
    min_reflector_columns: int = 3  # one beam width
    max_peak_to_body_ratio: float = 1.35  # of a reflector's peak to what lasts that long
    deep_burst_rows: int = 14  # no reflector's echo spans so many
    deep_burst_columns: int = 7  # covers a few consecutive bursts
    max_residual_length_mm: float = 10.0  # of a weak echo that a burst explains


@dataclass(frozen=True)
class AmplitudeGateParameters:
    """Which pixels are echoes. Each ratio is to the noise ceiling."""

    strong_echo_ratio: float = 2.7  # 8.6 dB: grain does not reach it in a hundred wheels
    long_echo_ratio: float = 1.25  # as the mean over a block of columns
    wide_echo_ratio: float = 1.5  # as the mean over three channels
    # On the columns or channel next to a strong echo; a spike has none.
    neighbour_ratio: float = 1.15
    boxed_wide_echo_ratio: float = 1.2  # in a detector's box, over three channels
    boxed_echo_ratio: float = 1.7  # in a detector's box, on one channel
    low_score_factor: float = 1.12  # raises both, in a box under the detector's threshold
    wide_echo_spreads: float = 12.0  # above the grain, which overlapping beams share
    sampled_pixel_count: int = 4000  # from which that spread is measured
    cluster_radius_columns: int = 4  # marks are dilated by it before they are labelled
    cluster_radius_rows: int = 2  # likewise in depth
    max_cluster_gap_channels: int = 3  # a weak channel does not split a cluster
    max_cluster_count: int = 400  # a wheel with more is too noisy to decide
    max_box_count: int = 3000  # by score; strong echoes need no box


@dataclass(frozen=True)
class SizingParameters:
    """Separating a cluster's echoes, and sizing each by the 6 dB drop."""

    padding_columns: int = 16  # around a cluster, so that it contains the drop
    padding_rows: int = 5  # likewise in depth
    # Of its peak, to which a separate echo falls before a stronger one.
    valley_fraction: float = 0.62
    min_secondary_peak_ratio: float = 1.6  # to the noise ceiling; a lower peak may be grass
    min_secondary_peak_columns: int = 8  # a peak this long counts even if it is lower
    weak_echo_ratio: float = 2.2  # to the noise ceiling; under it, grass hides the drop
    weak_echo_depth_margin_mm: float = 0.5  # by which a weak echo may extend deeper
    min_saturated_pixels: int = 5  # in a cross-section, for an echo far above full scale
    saturated_edge_fraction: float = 0.95  # of full scale, where such an echo has about halved
    min_sizing_channel_ratio: float = 3.0  # to the noise ceiling, to size a saturated echo
    max_peak_count: int = 200  # in one cluster, which bounds the run time
    shoulder_margin_rows: int = 2  # added to the cut below a secondary peak


@dataclass(frozen=True)
class SeverityParameters:
    """Amplitudes relative to the reference reflector."""

    min_high_db: float = 0.0  # as strong as the reference reflector
    min_medium_db: float = -6.0  # half its amplitude


@dataclass(frozen=True)
class PlateHoleParameters:
    """Recognising the ring of plate holes, and a cracked hole in it."""

    depth_spread_mm: float = 3.5  # between the holes of one ring
    depth_tolerance_mm: float = 5.0  # from the recipe's depth
    pitch_tolerance_mm: float = 16.0  # from a hole's predicted position
    # So that a wheel of another size is recognised.
    pitch_ratio_range: tuple[float, float] = (0.75, 1.35)
    max_amplitude_ratio: float = 1.7  # to the median hole; more is a crack
    max_excess_length_mm: float = 8.0  # over the median hole; more is a crack
    max_excess_length_fraction: float = 0.2  # applies where it gives the larger limit
    repeat_tolerance_mm: float = 2.0  # from a repeat echo that the recipe lists
    min_amplitude_columns: int = 3  # that must reach an amplitude; a burst is shorter
    min_fringe_drop_db: float = 3.0  # under its hole, for a repeat or an echo on adjacent channels
    min_tail_drop_db: float = 6.0  # under its hole, for a fragment of its tail
    # Length and extra depth of a fragment that grass or a burst splits off.
    max_tail_mm: float = 11.0


@dataclass(frozen=True)
class MergingParameters:
    """Which echoes belong to one flaw."""

    depth_tolerance_mm: float = 2.5  # between two segments of one flaw
    max_gap_mm: float = 4.0  # between them, along the tread
    max_gap_channels: int = 3  # between them, across the tread
    min_repeat_drop_db: float = 5.0  # a round flaw's repeat echoes are weaker than its first
    max_creeping_wave_delay_mm: float = 12.0  # of the wave that travels around the flaw
    double_bounce_tolerance_mm: float = 4.0  # from twice the flaw's depth


@dataclass(frozen=True)
class VerdictParameters:
    """The cut depth, and acceptance without a reference wheel, when the gain is unverified."""

    depth_error_mm: float = 0.55  # by which a flaw's deepest edge may be read too shallow
    uncalibrated_margin_db: float = 6.0  # under the reject level, for a finding to pass
    # Of full scale; a lower entry echo suggests low gain.
    min_uncalibrated_entry_fraction: float = 0.5


@dataclass(frozen=True)
class ReferenceCheckParameters:
    """Matching the reference wheel's reflectors to alarms."""

    angle_tolerance_deg: float = 3.0  # from the recipe's angle, after the best rotation
    depth_tolerance_mm: float = 5.0  # from the recipe's depth
    channel_tolerance: int = 4  # from the recipe's channel
    max_drift_db: float = 3.0  # from the stated amplitude, or from the first passed check's


@dataclass(frozen=True)
class WheelParameters:
    """All stages. Derive a variant with `dataclasses.replace`."""

    interface_gate: InterfaceGateParameters = InterfaceGateParameters()
    revolution: RevolutionParameters = RevolutionParameters()
    signal: SignalParameters = SignalParameters()
    grain: GrainParameters = GrainParameters()
    noise_floor: NoiseFloorParameters = NoiseFloorParameters()
    back_wall: BackWallParameters = BackWallParameters()
    gain: GainParameters = GainParameters()
    interference: InterferenceParameters = InterferenceParameters()
    amplitude_gate: AmplitudeGateParameters = AmplitudeGateParameters()
    sizing: SizingParameters = SizingParameters()
    severity: SeverityParameters = SeverityParameters()
    plate_holes: PlateHoleParameters = PlateHoleParameters()
    merging: MergingParameters = MergingParameters()
    verdict: VerdictParameters = VerdictParameters()
    reference_check: ReferenceCheckParameters = ReferenceCheckParameters()


DEFAULT_PARAMETERS = WheelParameters()
