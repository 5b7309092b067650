"""The simulated instrument and PLC tolerate the delays of a busy machine."""

import time
from concurrent.futures import ThreadPoolExecutor

from calib.demo import RECIPE
from calib.harness import find_free_port
from calib.plc import PlcSimulator
from calib.simulate import generate_wheel_messages
from calib.simulators.wheel.wheel import create_reference_wheel
from edge.link.replay import replay_messages
from edge.link.transports import LINK_TIMEOUT_S
from edge.wheel.plc.handshake import REFERENCE, STATUS_REGISTERS


def start_cell(start_daemon, modbus_port):
    recipes = [RECIPE.model_dump(exclude_defaults=True)]
    return start_daemon(instrument="paut120", modbus={"port": modbus_port}, recipes=recipes)


def delay_messages(messages, indexes, delay_s):
    for index, message in enumerate(messages):
        if index in indexes:
            time.sleep(delay_s)
        yield message


def test_job_passes_when_frame_generation_exceeds_link_timeout(
    start_daemon, register_cleanup, paut_profile
):
    device = start_cell(start_daemon, modbus_port := find_free_port())
    plc = register_cleanup(PlcSimulator("127.0.0.1", modbus_port))
    plc.start_job(1, "REF", kind=REFERENCE)
    messages = generate_wheel_messages(create_reference_wheel(paut_profile, RECIPE, [1]), 1)
    # Before the first A-scan, and during the revolution.
    replay_messages(
        device.link_address,
        delay_messages(messages, {1, 17}, LINK_TIMEOUT_S + 0.5),
        paut_profile,
        0,
        append_end=True,
    )
    result = plc.wait_for_result()
    assert (result["verdict"], result["reason"]) == ("ok", "none")


def test_plc_connects_to_cell_that_is_still_starting(start_daemon, register_cleanup):
    with ThreadPoolExecutor() as executor:
        connecting = executor.submit(PlcSimulator, "127.0.0.1", modbus_port := find_free_port())
        start_cell(start_daemon, modbus_port)
        assert len(register_cleanup(connecting.result()).read_status()) == STATUS_REGISTERS
