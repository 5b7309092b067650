from itertools import islice

from calib.datasets.dataset import SimulatedDataset
from export.training.batches import load_batches


def test_workers_and_resumed_runs_load_distinct_images():
    def create_stream(stream_index):
        return SimulatedDataset("wheel").iter_split_samples("test", stream_index)

    batches = [
        batch
        for step in (0, 1)
        for batch in islice(load_batches(create_stream, step, 4, worker_count=2), 4)
    ]
    assert {(batch.images.shape[0], len(batch.ground_truths)) for batch in batches} == {(4, 4)}
    assert len({image.numpy().tobytes() for batch in batches for image in batch.images}) == 32
