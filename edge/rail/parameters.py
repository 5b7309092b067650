"""The tuned values that decide what alarms on rail, and which rail is untested.

Values that are fitted to one network are in its manifest: see `edge.core.postprocessing`.
Amplitudes are relative to the evaluation level.
"""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class OdometryParameters:
    """Encoder continuity, and the division of travel into passes."""

    max_step_jump_mm: float = 2000.0  # no overspeed explains a longer move between two steps
    max_unobserved_reverse_mm: float = 1000.0  # assumed of a trolley while its link is down
    forward_odds: float = 20.0  # after a restart, a reverse move costs this multiple of its length
    max_rail_lag_mm: float = 10_000.0  # one rail's frames never lag further behind the other's
    max_missed_start_mm: float = 100_000.0  # from further away, the trolley was in transit
    min_reversal_mm: float = 50.0  # a shorter reverse move is rocking, and starts no pass
    max_stride_steps: float = 2.2  # a longer stride leaves rail untested
    max_stride_after_loss_steps: float = 1.5  # the same, directly after lost frames
    gnss_stall_distance_m: float = 20.0  # GNSS movement without a step means a stalled encoder


@dataclass(frozen=True, kw_only=True)
class StaleDataParameters:
    """Data that repeats while the encoder counts, or changes while it is stationary."""

    # Real rail gives identical back wall echoes for up to 2.4 m.
    min_repeat_length_mm: float = 10_000.0
    max_repeat_period_steps: int = 2048  # the longest cycle of data that is searched for
    stationary_group_steps: int = 8  # stationary steps are evaluated in groups of this size
    min_reflector_echo_count: int = 3  # in one group and range cell; spikes give fewer
    range_cell_us: float = 8.0  # echoes in one cell belong to one reflector
    min_amplitude_db: float = 2.0  # weaker echoes fluctuate at standstill
    max_new_reflector_count: int = 4  # lifting the trolley and setting it down gives one


@dataclass(frozen=True, kw_only=True)
class BackWallParameters:
    """Tracking of the rail's height."""

    height_tolerance_mm: float = 16.0  # wear, and the step between a new rail and an old one
    foot_thickness_mm: float = 25.0  # only a 0° echo from above the foot is internal
    height_range_mm: tuple[float, float] = (135.0, 200.0)  # of all rail sections in use
    line_tolerance_mm: float = 3.0  # echoes within this of one depth form a line
    min_tracking_fraction: float = 0.5  # of the steps must give a line for it to set the height
    # With a back wall at fewer steps, a new height is searched for.
    reacquisition_fraction: float = 0.1


@dataclass(frozen=True, kw_only=True)
class SpikeFilterParameters:
    """Removal of electrical spikes."""

    max_unfiltered_spikes_per_step: float = 0.03  # training images have up to this rate
    max_amplitude_drop_db: float = 8.0  # of a reflector's echo, within two steps
    min_repeat_count: int = 2  # a flaw counts from three echoes up


@dataclass(frozen=True, kw_only=True)
class BoltHoleParameters:
    """Bolt holes, located by their geometry without the network."""

    radius_mm: float = 15.0  # of a fishbolt hole
    # An echo is timed by its leading edge; a shear pulse is longer.
    leading_edge_offset_mm: float = 2.5
    top_depth_fraction_range: tuple[float, float] = (0.33, 0.58)  # of the rail's height
    arc_length_range_mm: tuple[float, float] = (6.0, 75.0)  # of a hole's 0° trace
    min_arc_echo_count: int = 3  # spikes give fewer
    min_arc_gap_mm: float = 14.0  # a longer gap separates two arcs
    # Of a web probe's trace, below the top.
    trace_depth_range_mm: tuple[float, float] = (-6.0, 24.0)
    match_tolerance_mm: int = 6  # between a web echo's estimate of the centre and the arc's
    full_match_echo_count: int = 3  # echoes within that tolerance for a match score of 1
    min_peak_separation_mm: int = 45  # an offset further from the best is a competing solution
    top_height_range_mm: tuple[float, float] = (85.0, 110.0)  # above the base, where beams meet
    cell_mm: float = 24.0  # beams meet if they have echoes in two adjacent cells


@dataclass(frozen=True, kw_only=True)
class AmplitudeGateParameters:
    """The rule for a cluster of strong echoes."""

    min_amplitude_db: float = 2.0  # noise is mostly under the evaluation level
    cell_mm: float = 24.0  # echoes are counted in pairs of adjacent cells
    min_echo_travel_mm: float = 26.0  # of strong echoes in two cells, for a candidate
    min_echo_count: int = 6  # the lower limit at coarse steps
    ungraded_count_factor: float = 4.0  # without amplitudes, every echo counts as strong
    max_gap_cells: int = 2  # clusters further apart are two candidates
    max_unclipped_length_mm: float = 240.0  # a longer candidate is clipped to the window's core
    box_margin_rows: int = 3  # above and below a candidate's echoes
    band_rows: int = 4  # the range resolution of the search for noise bands
    band_margin_cells: int = 8  # a band can extend beyond the image
    max_flaw_cells: int = 12  # more cells at one range are a noise band; two flaws fill fewer
    ungraded_max_flaw_cells: int = 6  # such instruments record only a band's peaks
    max_noise_db: float = 12.0  # on an angle beam
    above_noise_weight: float = 3.0  # of a stronger echo in a band: a row of flaws is a band too
    ringing_radius_columns: int = 8  # a thin level line on an angle beam is probe ringing
    min_ringing_fill_fraction: float = 0.6  # of the columns, on that line
    max_ringing_adjacent_fraction: float = 0.15  # beside it; a reflector's trace slopes across rows
    horizontal_crack_min_db: float = 8.0  # a 0° band this strong is a crack
    horizontal_crack_strong_fraction: float = 0.9  # as is a steady one, since noise fluctuates
    hole_margin_mm: float = 80.0  # how far a hole's own echoes extend beyond its box
    rail_end_margin_mm: float = 130.0  # the same for a joint or a broken rail
    weld_margin_mm: float = 30.0  # the same for a weld
    flaw_margin_mm: float = 60.0  # the same for any other box
    flaw_margin_rows: int = 12  # and in depth
    hole_height_range_mm: tuple[float, float] = (25.0, 125.0)  # of a hole's echoes, above the base
    head_depth_mm: float = 50.0  # a flaw above this depth gives direct and bounced head echoes
    first_echo_quantile: float = 0.05  # of a horizontal crack's depths; the rest are multiples
    multiple_tolerance_mm: float = 20.0  # between a repeat echo and a multiple of the first depth


@dataclass(frozen=True, kw_only=True)
class BackWallLossParameters:
    """The rule for a missing back wall."""

    min_gap_mm: float = 7.0  # flaw-free rail loses its back wall for single steps
    long_gap_mm: float = 40.0  # one such gap alarms; flaw-free rail has none over 20 mm
    total_gap_mm: float = 150.0  # shorter gaps alarm at this sum in one window
    joint_gap_factor: float = 2.0  # a probe rocks on the rail ends, and loses more back wall there
    hole_shadow_mm: float = 15.0  # how far beyond its box a hole hides the back wall
    joint_shadow_mm: float = 40.0  # the same for a joint
    weld_shadow_mm: float = -20.0  # a weld's box is wider than its collar
    flaw_shadow_mm: float = 30.0  # the same for any other box
    echo_margin_mm: float = 30.0  # a box explains a gap only with an echo within this distance
    box_margin_rows: int = 8  # above and below the missing line


@dataclass(frozen=True, kw_only=True)
class RescoringParameters:
    """The geometry of further inferences around a flaw. Score limits are in the manifest."""

    match_distance_mm: float = 30.0  # between the boxes of one flaw in two shifted images
    neighbourhood_mm: float = 120.0  # beyond a flaw's box, other echoes affect its score
    min_strip_echo_count: int = 3  # a flaw counts from three echoes at the evaluation level
    head_overlap_rows: int = 8  # by which a head flaw's box may extend into the section
    # From a flaw to the centre of the image searched for a joint.
    joint_look_ahead_mm: float = 360.0


@dataclass(frozen=True, kw_only=True)
class ReclassificationParameters:
    """Geometric checks of the classes broken rail and hole crack."""

    min_head_echo_count: int = 3  # a broken rail reaches the head; otherwise it is a base crack
    base_margin_rows: int = 12  # of that base crack's box, above and below the back wall
    min_height_above_holes_mm: float = 8.0  # a 0° line above the holes is a web crack
    min_line_length_mm: float = 20.0  # of that line
    min_line_echo_count: int = 6  # on that line
    min_hole_count: int = 2  # needed to estimate the depth of the holes


@dataclass(frozen=True, kw_only=True)
class DecisionParameters:
    """Severity and escalation."""

    medium_severity_echo_count: int = 6  # echoes at the evaluation level indicate a flaw's size
    high_severity_echo_count: int = 20  # likewise
    max_adjacent_gap_mm: float = 50.0  # between the edges of two detections at one position


@dataclass(frozen=True, kw_only=True)
class SizingParameters:
    """A flaw's size and the probes that detected it, which a reference check requires."""

    drop_db: float = 6.0  # a flaw ends where its echo has halved
    min_probe_echo_count: int = 2  # at the evaluation level; a single echo may be a spike


@dataclass(frozen=True, kw_only=True)
class ImageInputParameters:
    """B-scans that arrive as image files."""

    back_wall_min_depth_fraction: float = 0.6  # of the image's height
    min_contrast_levels: int = 24  # grey levels between a drawn pixel and the background
    border_px: int = 3  # a frame at the lower edge is no back wall
    line_kernel_px: tuple[int, int] = (31, 5)  # width and height; it bridges a dotted line
    min_line_fill_fraction: float = 0.4  # of the kernel's width
    min_back_wall_fraction: float = 0.7  # of the image's width; holes and flaws shadow the rest
    edge_fraction: float = 0.02  # of the width; a box there may continue the previous image's flaw


@dataclass(frozen=True, kw_only=True)
class ProbeHealthParameters:
    """Noise limits and function checks of the probes."""

    max_noise_fraction: float = 0.3  # of one probe's pixels
    max_spikes_per_step: float = 0.27  # detection falls above this: `bench.real_trials limits`
    min_trace_echo_count: int = 3  # a dead probe gives spikes, but no echo trace
    max_trace_steps: float = 4.5  # those echoes lie within this travel
    trace_rows: int = 8  # and within one layer of this height
    function_check_radius_mm: float = 350.0  # around a joint or weld; it includes the bolt holes
    joint_window_count: int = 4  # the windows that a joint spans
    max_silent_joint_count: int = 3  # a rail end reflects a head beam only by chance
    max_silent_web_joint_count: int = 0  # every bolt hole faces the web probes
    max_silence_mm: float = 250_000.0  # real rail gives no angle echo for tens of metres


@dataclass(frozen=True, kw_only=True)
class GainParameters:
    """Gain, measured on the back wall and on reference reflectors."""

    max_drop_db: float = 7.0  # a flaw-free back wall drops by up to 6 dB for tens of metres
    recovery_drop_db: float = 5.0  # hysteresis: the fault clears at this drop
    short_mean_window_count: int = 5  # for the current level
    long_mean_window_count: int = 50  # for the baseline
    reference_repeatability_db: float = 2.0  # between two checks; a smaller drop is ignored


@dataclass(frozen=True, kw_only=True)
class JointMonitorParameters:
    """The web probes' offsets and gain, measured on each joint's bolt holes."""

    min_hole_count: int = 3  # consecutive holes that make a joint
    max_offset_error_mm: int = 55  # training images have web probe offsets up to this far out
    offset_search_mm: int = 330  # to each side of the profile's offset
    misfit_margin_holes: float = 1.5  # by which a wrong offset must match better, for a fault
    max_drop_db: float = 7.0  # holes differ by about 5 dB between joints
    low_joint_count: int = 3  # so a fault needs several consecutive low joints
    baseline_joint_count: int = 15  # the baseline is their median


@dataclass(frozen=True, kw_only=True)
class RailParameters:
    """One group for each stage, in pipeline order."""

    odometry: OdometryParameters = OdometryParameters()
    stale_data: StaleDataParameters = StaleDataParameters()
    back_wall: BackWallParameters = BackWallParameters()
    spike_filter: SpikeFilterParameters = SpikeFilterParameters()
    bolt_holes: BoltHoleParameters = BoltHoleParameters()
    amplitude_gate: AmplitudeGateParameters = AmplitudeGateParameters()
    back_wall_loss: BackWallLossParameters = BackWallLossParameters()
    rescoring: RescoringParameters = RescoringParameters()
    reclassification: ReclassificationParameters = ReclassificationParameters()
    decision: DecisionParameters = DecisionParameters()
    sizing: SizingParameters = SizingParameters()
    image_input: ImageInputParameters = ImageInputParameters()
    probe_health: ProbeHealthParameters = ProbeHealthParameters()
    gain: GainParameters = GainParameters()
    joint_monitor: JointMonitorParameters = JointMonitorParameters()


DEFAULT_RAIL_PARAMETERS = RailParameters()
