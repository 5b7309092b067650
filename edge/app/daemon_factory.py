"""Assembles and runs the daemon for a rail trolley or a wheel cell."""

from __future__ import annotations

import threading
from contextlib import closing
from functools import partial

from edge.app.config import Config
from edge.app.servers import run_servers
from edge.console.live_view import LiveContext
from edge.core.messages import GnssFix
from edge.daemon.engine_supervisor import EngineSupervisor
from edge.daemon.loop import Daemon
from edge.daemon.state_lock import lock_state_directory
from edge.link.profile import RailProfile, WheelProfile
from edge.rail.inspection import RailInspection
from edge.register.live_matcher import LiveDefectMatcher
from edge.wheel.inspection import WheelInspection
from edge.wheel.plc.handshake import StartJob, StopJob
from edge.wheel.plc.modbus_server import PlcLink


def _run_rail_daemon(
    config: Config, profile: RailProfile, engines: EngineSupervisor, stop_event: threading.Event
) -> None:
    inspection = RailInspection(profile, engines, bool(config.link.folder), config.codes)

    def post_gnss_fix(fix: GnssFix) -> None:
        daemon.post_task(partial(inspection.process_messages, [fix]))

    defect_matcher = LiveDefectMatcher(config.journal)
    with (
        closing(Daemon(config, engines, inspection, enricher=defect_matcher)) as daemon,
        run_servers(LiveContext(daemon, defect_matcher=defect_matcher)),
    ):
        if config.gnss:
            from edge.link.gnss_receiver import receive_gnss_fixes

            daemon.threads.start(
                "gnss", partial(receive_gnss_fixes, config.gnss, post_gnss_fix, stop_event)
            )
        daemon.run(stop_event)


def _run_wheel_daemon(
    config: Config, profile: WheelProfile, engines: EngineSupervisor, stop_event: threading.Event
) -> None:
    assert config.modbus
    inspection = WheelInspection(profile, engines, config.recipes, config.modbus.commissioning)

    def post_plc_request(plc_request: StartJob | StopJob) -> None:
        daemon.post_task(
            partial(inspection.handle_plc_request, plc_request),
            new_recording=isinstance(plc_request, StartJob),
        )

    plc = PlcLink(config.modbus, post_plc_request)
    with (
        closing(Daemon(config, engines, inspection, [plc])) as daemon,
        run_servers(LiveContext(daemon, wheel_inspection=inspection, plc=plc)),
    ):
        daemon.run(stop_event)


def serve_daemon(config: Config, stop_event: threading.Event) -> None:
    """Run the pipeline on this thread until `stop_event` is set, then drain it."""
    with lock_state_directory(config.state), EngineSupervisor(config) as engines:
        if isinstance(config.instrument, RailProfile):
            _run_rail_daemon(config, config.instrument, engines, stop_event)
        else:
            _run_wheel_daemon(config, config.instrument, engines, stop_event)
