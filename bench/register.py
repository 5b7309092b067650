"""Test a simulated line twice and score the defect register.

python -m bench.register [KM [SEED [backwards]]]

Both runs go through the rail pipeline and the live defect matcher into one journal. The second has
a 40 m chainage offset and a 1% encoder error, and contains doubled flaws, new flaws and replaced
rails.
"""

import sys
from collections import Counter
from contextlib import closing
from pathlib import Path
from tempfile import TemporaryDirectory

from bench.figures import print_metrics
from calib.rail_evaluation import AlarmMatching, compute_ratio
from calib.simulators.rail.layout import MIN_DETECTABLE_ECHOES
from calib.simulators.rail.repeat_run import RepeatRunConfig, simulate_repeat_run
from calib.simulators.rail.track import simulate_track
from edge.bundle.archive import load_built_in_bundle
from edge.bundle.detector import open_detector
from edge.core.events import Alarm, DefectMatched, RailFinding, RunStarted
from edge.core.messages import End, Start
from edge.core.rail_classes import get_flaw_kind
from edge.core.run_config import RunConfig
from edge.journal.reader import open_journal
from edge.journal.writer import JournalWriter
from edge.link.profile import load_profile
from edge.rail.inspection import RailInspection
from edge.register.live_matcher import LiveDefectMatcher
from edge.register.materialized_views import LineView

PROFILE, FLAW_SPACING_MM, START_KM, CHAINAGE_OFFSET_KM = (
    load_profile("avicon31"),
    25_000,
    100.0,
    0.04,
)


def inspect_run(journal_path, detector, run_config, sections):
    """Inspect `sections` as one run into the journal, and return their ground-truth flaws."""
    inspection, matcher, flaws = (
        RailInspection(PROFILE, detector),
        LiveDefectMatcher(journal_path),
        [],
    )
    with closing(JournalWriter(journal_path)) as writer:
        writer.add_events(matcher(inspection.process_messages([Start(run_config)])))
        matcher.latest_run.known_defects.result()
        for section in sections:
            flaws += section.flaws
            writer.add_events(
                matcher(inspection.process_messages(section.echoes.split_into_blocks(2048)))
            )
        writer.add_events(matcher(inspection.process_messages([End()])))
        writer.commit({})
    return flaws


def match_to_ground_truth(findings, flaws):
    """Map each finding id to its ground-truth flaw. Among overlapping flaws, match by kind."""
    truth = {}
    for kind in (*{get_flaw_kind(flaw.name) for flaw in flaws}, None):
        unmatched = [
            finding
            for finding in findings
            if finding.id not in truth and kind in (None, get_flaw_kind(finding.class_))
        ]
        candidate_flaws = [flaw for flaw in flaws if kind in (None, get_flaw_kind(flaw.name))]
        indices_by_flaw = AlarmMatching.from_positions(
            candidate_flaws, [finding.position_mm for finding in unmatched]
        ).alarm_indices_by_flaw
        for flaw, indices in zip(candidate_flaws, indices_by_flaw, strict=True):
            truth |= {
                unmatched[index].id: (flaw.section_index, flaw.owner_index) for index in indices
            }
    return truth


def score_register(journal_path, flaws_by_run, km):
    with open_journal(journal_path) as reader:
        runs = [event.run for event in reader.get_events_by_type(RunStarted)]
        findings_by_run = [
            [event for event in reader.get_run_history(run) if isinstance(event, RailFinding)]
            for run in runs
        ]
        late_match_ids = {event.of for event in reader.get_events_by_type(DefectMatched)}
        defects = LineView(reader, "Main").get_defects()
    promotions = {
        finding.id: finding.raises
        for finding in findings_by_run[1]
        if getattr(finding, "raises", None)
    }
    unpromoted_by_run = [
        [finding for finding in findings if finding.id not in promotions]
        for findings in findings_by_run
    ]
    truth_by_run = [
        match_to_ground_truth(*pair) for pair in zip(unpromoted_by_run, flaws_by_run, strict=True)
    ]
    truth_by_run[1] |= {
        alarm_id: truth_by_run[1][source_id]
        for alarm_id, source_id in promotions.items()
        if source_id in truth_by_run[1]
    }
    truth = truth_by_run[0] | truth_by_run[1]
    first_flaws, second_flaws = (
        {(flaw.section_index, flaw.owner_index): flaw for flaw in flaws} for flaws in flaws_by_run
    )
    defects_by_flaw, mismatch_count = {}, 0
    for defect in defects:
        flaws = [
            {truth[finding_id] for finding_id in visit.finding_ids if finding_id in truth}
            for visit in defect.visits
        ]
        mismatch_count += len(flaws) == 2 and all(flaws) and not flaws[0] & flaws[1]
        for flaw in set.union(*flaws):
            defects_by_flaw.setdefault(flaw, []).append(defect)
    detected_twice = set(truth_by_run[0].values()) & set(truth_by_run[1].values())
    matched = {
        flaw
        for flaw in detected_twice
        if any(len(defect.visits) == 2 for defect in defects_by_flaw.get(flaw, ()))
    }
    grown = {
        flaw for flaw in matched if any(defect.trend == "grown" for defect in defects_by_flaw[flaw])
    }
    doubled = {flaw for flaw in matched if second_flaws[flaw].change == "doubled"}
    new = [
        flaw
        for flaw in defects_by_flaw
        if flaw in second_flaws and second_flaws[flaw].change == "new"
    ]
    removed = [flaw for flaw in defects_by_flaw if flaw not in second_flaws]
    print_metrics(
        detected_twice=len(detected_twice),
        matched=compute_ratio(len(matched), len(detected_twice)),
        wrongly_matched=mismatch_count,
        new=len(new),
        classified_new=sum(
            all(defect.trend == "new" for defect in defects_by_flaw[flaw]) for flaw in new
        ),
        removed=dict(Counter(defects_by_flaw[flaw][0].trend for flaw in removed)),
        doubled=len(doubled),
        doubled_classified_grown=compute_ratio(len(grown & doubled), len(doubled)),
        unchanged_classified_grown=compute_ratio(len(grown - doubled), len(matched - doubled)),
        unsure=sum(bool(defect.unsure) for defect in defects),
        doubled_missed=dict(Counter(second_flaws[flaw].name for flaw in doubled - grown)),
    )
    alarms = [
        [finding for finding in findings if isinstance(finding, Alarm)]
        for findings in findings_by_run
    ]
    alarmed = [{truth.get(finding.id) for finding in run} for run in alarms]
    detectable = {
        flaw
        for flaw in first_flaws
        if flaw in second_flaws and first_flaws[flaw].echo_count >= MIN_DETECTABLE_ECHOES
    }
    unchanged = {flaw for flaw in detectable if not second_flaws[flaw].change}
    marginal = {flaw for flaw in unchanged if first_flaws[flaw].echo_count == MIN_DETECTABLE_ECHOES}
    repeat_alarms = [finding for finding in alarms[1] if truth.get(finding.id) in matched]
    false_defects = [
        defect
        for defect in defects
        if not any(
            finding_id in truth for visit in defect.visits for finding_id in visit.finding_ids
        )
    ]
    print_metrics(
        unchanged_flaws=len(unchanged),
        alarmed_in_one_run=compute_ratio(len(unchanged & alarmed[0]), len(unchanged)),
        alarmed_after_two=compute_ratio(len(unchanged & set.union(*alarmed)), len(unchanged)),
        with_three_echoes=compute_ratio(len(marginal & set.union(*alarmed)), len(marginal)),
        promoted=len(promotions),
        promoted_falsely=sum(alarm_id not in truth for alarm_id in promotions),
        false_alarms_per_km=[
            compute_ratio(sum(alarm.id not in truth for alarm in run), km) for run in alarms
        ],
        false_defects_per_km=compute_ratio(len(false_defects), km),
        matched_immediately=compute_ratio(
            sum(bool(finding.defect) for finding in repeat_alarms), len(repeat_alarms)
        ),
        matched_by_run_end=compute_ratio(
            sum(bool(finding.defect) or finding.id in late_match_ids for finding in repeat_alarms),
            len(repeat_alarms),
        ),
    )


def main(km=20.0, seed=2041, backwards=""):
    km, track_arguments = float(km), (int(seed), float(km) * 1e6, FLAW_SPACING_MM)
    second_run = RunConfig(line="Main", start_km=START_KM + CHAINAGE_OFFSET_KM)
    if backwards:
        second_run = RunConfig(
            line="Main", start_km=START_KM + km + CHAINAGE_OFFSET_KM, direction="down"
        )
    repeat_config = RepeatRunConfig(backwards=bool(backwards), encoder_error=0.01, aged=True)
    with (
        TemporaryDirectory() as directory,
        closing(open_detector(load_built_in_bundle("rail"), "cpu")) as detector,
    ):
        journal_path = Path(directory, "journal.sqlite")
        flaws_by_run = [
            inspect_run(
                journal_path,
                detector,
                RunConfig(line="Main", start_km=START_KM),
                simulate_track(PROFILE, *track_arguments),
            ),
            inspect_run(
                journal_path,
                detector,
                second_run,
                simulate_repeat_run(PROFILE, PROFILE, *track_arguments, repeat_config),
            ),
        ]
        score_register(journal_path, flaws_by_run, km)


if __name__ == "__main__":
    main(*sys.argv[1:])
