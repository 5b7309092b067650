"""The handshake, its request queue and the wheel inspection, under any order of events."""

from collections import deque
from dataclasses import replace
from functools import cache

import numpy as np
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from calib.simulators.wheel.reflectors import Reflector
from calib.simulators.wheel.wheel import SimulatedWheel, create_reference_wheel
from edge.bundle.archive import load_built_in_bundle
from edge.bundle.detector import open_detector
from edge.core.events import ReferenceCheckResult, Verdict
from edge.link.profile import load_profile
from edge.wheel.inspection import WheelInspection
from edge.wheel.plc import handshake
from edge.wheel.plc.handshake import Handshake, StartJob
from edge.wheel.recipe import KnownReflector, Recipe

PROFILE = load_profile("paut120").model_copy(update={"channels": 2})
RECIPE = Recipe(
    diameter_mm=326, plate_holes=0, reflectors=(KnownReflector(angle_deg=0, depth_mm=25),)
)
QUARTER_COUNT = 4


@cache
def get_detector():
    return open_detector(load_built_in_bundle("wheel"), "cpu")


@cache
def get_quarter_scans(kind):
    flaws = [Reflector("internal", 600, 40, 0, 15)] * (kind == "flawed")
    wheel = (
        create_reference_wheel(PROFILE, RECIPE, [1])
        if kind == "reference"
        else SimulatedWheel(PROFILE, RECIPE, np.random.default_rng(1), flaws)
    )
    return list(wheel.generate_a_scans(block_size=256))


def run_job(inspection, kind, wheel="W", as_reference=False):
    events = inspection.handle_plc_request(
        StartJob(1, 1, handshake.REFERENCE if as_reference else handshake.WHEEL, None, wheel)
    )
    return next(
        event
        for event in events
        + inspection.process_messages(get_quarter_scans(kind))
        + inspection.handle_pause()
        if isinstance(event, Verdict | ReferenceCheckResult)
    )


def create_inspection(recipe=RECIPE, state=None, detector=None):
    inspection = WheelInspection(PROFILE, detector or get_detector(), [recipe])
    if state:
        inspection.restore_state(state, list)
    return inspection


def test_ok_requires_reference_and_failed_check_lists_affected_wheels():
    inspection = create_inspection()
    assert run_job(inspection, "sound").code == "no_reference"
    assert run_job(inspection, "flawed").verdict == "not_ok"
    assert run_job(inspection, "reference", as_reference=True).passed
    assert [run_job(inspection, "sound", name).verdict for name in "AB"] == ["ok", "ok"]
    inspection = create_inspection(state=inspection.save_state())
    assert run_job(inspection, "sound", "C").verdict == "ok"
    failed = run_job(inspection, "sound", as_reference=True)
    assert (failed.passed, failed.in_doubt) == (False, ("A", "B", "C"))
    assert run_job(inspection, "sound").verdict == "not_decidable"


def test_interrupted_reference_job_invalidates_previous_check():
    inspection = create_inspection()
    run_job(inspection, "reference", as_reference=True)
    inspection.handle_plc_request(StartJob(2, 1, handshake.REFERENCE, None, "R"))
    assert run_job(create_inspection(state=inspection.save_state()), "sound").code == "no_reference"


def test_reference_check_is_valid_only_for_its_bundle_and_recipe():
    inspection = create_inspection()
    run_job(inspection, "reference", as_reference=True)
    other_bundle = replace(get_detector(), bundle=replace(get_detector().bundle, id="other"))
    for change in (
        {"recipe": RECIPE.model_copy(update={"reject_from_db": 3})},
        {"detector": other_bundle},
    ):
        assert (
            run_job(create_inspection(state=inspection.save_state(), **change), "sound").verdict
            == "not_decidable"
        )


class HandshakeMachine(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        inspection = create_inspection()
        run_job(inspection, "reference", as_reference=True)
        self.saved_state, self.now_s, self.job_number = inspection.save_state(), 0, 0
        self.plc_registers = [0] * handshake.COMMAND_REGISTERS
        self.kind, self.sent_count, self.received_count = "sound", QUARTER_COUNT, 0
        self.restart_daemon()
        self.write(handshake.BITS, 0)

    def write(self, address, *values):
        self.plc_registers[address : address + len(values)] = values
        self.queue += self.handshake.write(address, values, self.now_s)

    @rule()
    def restart_daemon(self):
        self.handshake, self.queue, self.is_job_open = Handshake(5), deque(), False
        self.inspection = create_inspection(state=self.saved_state)

    @rule(kind=st.sampled_from(["sound", "sound", "flawed"]))
    def start_job(self, kind):
        self.job_number, self.kind, self.sent_count, self.received_count, self.is_job_open = (
            self.job_number + 1,
            kind,
            0,
            0,
            True,
        )
        self.write(handshake.BITS, 0)
        self.write(
            handshake.JOB,
            self.job_number,
            1,
            0,
            0,
            0,
            0,
            *handshake.encode_wheel_id(f"W{self.job_number}"),
        )
        self.write(handshake.BITS, handshake.START)

    @rule(kind=st.sampled_from(["sound", "flawed"]))
    def run_complete_job(self, kind):
        self.start_job(kind)
        self.rotate_wheel(QUARTER_COUNT, drops_first_block=False)
        self.process_queue(99)

    @rule()
    def write_all_registers(self):
        """Rewrite all registers, as a cyclic PLC does, even after a daemon restart."""
        self.write(0, *self.plc_registers)

    @precondition(lambda self: self.sent_count < QUARTER_COUNT)
    @rule(
        count=st.sampled_from([1, 2, 4, 4]),
        drops_first_block=st.sampled_from([False, False, False, True]),
    )
    def rotate_wheel(self, count, drops_first_block):
        blocks = get_quarter_scans(self.kind)[self.sent_count : self.sent_count + count]
        self.sent_count += len(blocks)
        self.queue += blocks[drops_first_block:]
        self.received_count += len(blocks[drops_first_block:])

    @rule(count=st.sampled_from([1, 99, 99]))
    def process_queue(self, count):
        for _ in range(min(count, len(self.queue))):
            item = self.queue.popleft()
            events = (
                self.inspection.handle_plc_request(item)
                if hasattr(item, "id")
                else self.inspection.process_messages([item])
            )
            events += [] if self.queue else self.inspection.handle_pause()
            for result in handshake.extract_plc_results(events):
                self.handshake.set_result(result)
            self.saved_state = self.inspection.save_state()

    @rule(
        bit=st.sampled_from([handshake.ABORT, handshake.ACKNOWLEDGE, handshake.REVOLUTION_COMPLETE])
    )
    def send_pulse(self, bit):
        had_result = self.handshake.get_status_registers()[handshake.BITS] & handshake.RESULT_VALID
        self.write(handshake.BITS, 0)
        self.write(handshake.BITS, bit)
        self.is_job_open &= not (
            bit == handshake.ABORT or (bit == handshake.ACKNOWLEDGE and had_result)
        )

    @rule(downtime_s=st.sampled_from([1, 20]))
    def restart_plc(self, downtime_s):
        self.now_s += downtime_s
        self.queue += self.handshake.handle_heartbeat(True, self.now_s)
        self.write(0, *[0] * handshake.COMMAND_REGISTERS)

    @invariant()
    def check_verdict_matches_current_wheel(self):
        status = self.handshake.get_status_registers()
        assert bool(status[handshake.VERDICT]) == bool(
            status[handshake.BITS] & handshake.RESULT_VALID
        )
        assert bool(status[handshake.BITS] & handshake.STARTED) == self.is_job_open
        if status[handshake.VERDICT]:
            assert (
                status[handshake.JOB],
                handshake.decode_wheel_id(status[handshake.WHEEL_ID]),
            ) == (
                self.job_number,
                f"W{self.job_number}",
            )
        if status[handshake.VERDICT] == handshake.VERDICTS["ok"]:
            assert (self.kind, self.received_count) == ("sound", QUARTER_COUNT)
            OBSERVED_VERDICTS.add("ok")
        if status[handshake.VERDICT] == handshake.VERDICTS["not_ok"]:
            assert self.kind == "flawed"
            OBSERVED_VERDICTS.add("not_ok")


OBSERVED_VERDICTS = set()


def test_no_event_order_yields_stale_or_wrong_verdict():
    run_state_machine_as_test(
        HandshakeMachine, settings=settings(max_examples=150, stateful_step_count=30)
    )
    assert {"ok", "not_ok"} == OBSERVED_VERDICTS
