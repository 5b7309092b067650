"""Tests that merged and frame-by-frame decoding of a recording give the same events."""

from dataclasses import replace

import pytest

from edge.core.errors import InputError
from edge.core.events import Alarm, Stretch, Untested
from edge.link.protocol import Encoder, decode_stream
from edge.rail.scan import scan_rail
from testkit.rail_builders import AVICON_PROFILE, get_alarm_positions, simulate_rail

BLOCKS = simulate_rail(20_000, cracks=[3000, 11_000]).split_into_blocks(20)


def scan_blocks(blocks, detector, merge_echoes, events):
    data = b"".join(map(Encoder(), blocks))
    events.extend(scan_rail(decode_stream([data], merge_echoes), AVICON_PROFILE, detector))
    return events


def summarise_events(events):
    kinds = Alarm | Stretch | Untested
    return sorted(
        str(replace(event, id="", run="").to_dict() | {"session": 0})
        for event in events
        if isinstance(event, kinds)
    )


@pytest.mark.parametrize("silent_rail", [0, 1])
@pytest.mark.parametrize("pause_mm", [900, 1900, 2200, 3100, 8000])
def test_gap_on_one_rail_does_not_affect_other_rail(rail_detector, silent_rail, pause_mm):
    blocks = [
        replace(block, rail=side)
        for block in BLOCKS
        for side in (0, 1)
        if side != silent_rail or not 6000 < block.position_mm[0] < 6000 + pause_mm
    ]
    merged, unmerged = (
        scan_blocks(blocks, rail_detector, merge_echoes, []) for merge_echoes in (True, False)
    )
    assert summarise_events(merged) == summarise_events(unmerged)
    assert sum(isinstance(event, Stretch) for event in merged) == 1
    assert {
        event.rail for event in merged if isinstance(event, Untested) and event.reason != "edge"
    } == {silent_rail}


@pytest.mark.parametrize("merge_echoes", [True, False])
def test_unknown_channel_preserves_earlier_alarms(rail_detector, merge_echoes):
    blocks, events = list(BLOCKS), []
    blocks[350] = replace(blocks[350], channel=blocks[350].channel + len(AVICON_PROFILE.channels))
    with pytest.raises(InputError, match="sends channel"):
        scan_blocks(blocks, rail_detector, merge_echoes, events)
    assert get_alarm_positions(events) == [3000, 11_000]
    (untested,) = (
        event for event in events if isinstance(event, Untested) and event.reason == "instrument"
    )
    assert 12_500 < untested.from_mm < blocks[350].position_mm[0] < untested.to_mm < 13_500
