"""Selection of the samples for INT8 calibration."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import chain, zip_longest

from calib.samples import Sample

NOISE_QUEUE_KEY = -1  # This queue holds all images, ordered by mean pixel value.


def select_calibration_set(samples: Sequence[Sample], count: int) -> list[Sample]:
    """Select `count` samples round-robin from both extremes of each class and of noise."""
    entries_by_class: dict[int, list[tuple[float, int]]] = defaultdict(list)
    for index, sample in enumerate(samples):
        entries_by_class[NOISE_QUEUE_KEY].append((float(sample.image.mean()), index))
        for label, strength in zip(sample.boxes.label, sample.strength, strict=True):
            entries_by_class[int(label)].append((float(strength), index))
    queues = [
        sorted(entries, reverse=descending)
        for entries in entries_by_class.values()
        for descending in (False, True)
    ]
    interleaved = filter(None, chain.from_iterable(zip_longest(*queues)))
    indices = (index for _, index in interleaved)
    return [samples[index] for index in list(dict.fromkeys(indices))[:count]]
