from edge.core.faults import FaultCode
from edge.core.messages import End, Mark, RecordingHeader
from edge.daemon import recordings, spool
from edge.daemon.recordings import RecordingStore
from edge.daemon.settings import StorageSettings
from edge.daemon.spool import Spool
from edge.link.protocol import Encoder


def open_spool(directory, saved_state="", **storage):
    store = RecordingStore(
        directory,
        StorageSettings(**{"keep_free_mb": 0} | storage),
        lambda: RecordingHeader("egt60", {}),
    )
    return store, Spool(store, saved_state)


def drain_spool(queue):
    texts = []
    while queue.lag_s:
        batch = queue.dequeue_batch(0)
        texts += (
            batch()
            if callable(batch)
            else [message.text.strip() for message in batch if isinstance(message, Mark)]
        )
    return texts


def list_stages(directory):
    return [path.name.split(".")[1] for path in sorted(directory.iterdir())]


def test_backlog_spills_to_disk_in_order_and_survives_restart(tmp_path, monkeypatch):
    monkeypatch.setattr(spool, "MAX_BUFFERED_BYTES", 10_000)
    monkeypatch.setattr(recordings, "MAX_FILE_BYTES", 400_000)
    (_, queue), encode = open_spool(tmp_path), Encoder()
    for number in range(900):
        queue.receive_content([encode(Mark(f"{number:<1000}"))])
        if number == 500:
            queue.add_task(lambda: ["command"])
    first_batch = [
        message.text.strip() for message in queue.dequeue_batch(0) if isinstance(message, Mark)
    ]
    saved_state, numbers = queue.serialize_state(), list(map(str, range(900)))
    assert first_batch + drain_spool(queue) == [*numbers[:501], "command", *numbers[501:]]
    replayed = drain_spool(open_spool(tmp_path, saved_state)[1])
    assert first_batch + replayed == numbers


def test_retention_deletes_clean_recordings_first_and_never_unanalysed_ones(tmp_path, monkeypatch):
    monkeypatch.setattr(recordings, "CHECK_INTERVAL_S", 0)
    (store, queue), encode = open_spool(tmp_path, recordings_gb=35e-6), Encoder()

    def record_run(analysed=True, findings=False):
        queue.receive_content([*(encode(Mark(" " * 3000)) for _ in range(3)), encode(End())])
        if analysed:
            drain_spool(queue)
            queue.mark_for_retention() if findings else None
            queue.on_committed()

    record_run(findings=True)
    for _ in range(6):
        record_run()
    assert list_stages(tmp_path) == ["findings", "clean", "clean", "clean"]
    for _ in range(6):
        record_run(analysed=False)
    assert (list_stages(tmp_path), store.fault) == (["waiting"] * 6, None)


def test_frames_are_analysed_when_recording_fails(tmp_path):
    store, queue = open_spool(tmp_path, keep_free_mb=1e12)
    queue.receive_content([Encoder()(Mark("received"))])
    assert drain_spool(queue) == ["received"]
    assert store.fault.code is FaultCode.RECORDING


def test_repeatedly_crashing_backlog_is_skipped_and_retained(tmp_path):
    open_spool(tmp_path)[1].receive_content([Encoder()(Mark("poison"))])
    saved_state, replays = "", []
    for _ in range(5):
        queue = open_spool(tmp_path, saved_state)[1]
        saved_state = queue.serialize_state()
        replays.append(drain_spool(queue))
    assert replays == [["poison"]] * 3 + [[]] * 2
    queue.receive_content([Encoder()(Mark("new"))])
    assert drain_spool(queue) == ["new"]
    queue.on_committed()
    assert list_stages(tmp_path) == ["findings", "waiting"]
