"""A priority queue of undelivered events: highest severity first, then oldest first."""

from __future__ import annotations

from array import array
from collections import deque

from edge.journal.outbox_message import RANK_COUNT, OutboxMessage


class _RankQueue:
    """The FIFO queue of one rank. A journalled event takes 16 bytes: its seq and creation time."""

    def __init__(self) -> None:
        self.recorded = array("d")
        self.head_index = 0  # the number of values already popped from `recorded`
        self.unrecorded: deque[OutboxMessage] = deque()

    def __len__(self) -> int:
        return (len(self.recorded) - self.head_index) // 2 + len(self.unrecorded)

    def drop_popped(self) -> None:
        del self.recorded[: self.head_index]
        self.head_index = 0


class Backlog:
    def __init__(self) -> None:
        self._queues = [_RankQueue() for _ in range(RANK_COUNT)]

    def __len__(self) -> int:
        return sum(map(len, self._queues))

    @property
    def next_rank(self) -> int:
        """The rank of the next event to be popped."""
        return next((rank for rank, queue in enumerate(self._queues) if len(queue)), RANK_COUNT)

    def push(self, message: OutboxMessage) -> None:
        queue = self._queues[message.rank]
        if message.seq is None:
            queue.unrecorded.append(message)
        else:
            queue.recorded.extend((message.seq, message.created_s))

    def push_front(self, message: OutboxMessage) -> None:
        single = Backlog()
        single.push(message)
        self.prepend_backlog(single)

    def prepend_backlog(self, earlier: Backlog) -> None:
        """Move all events of `earlier` to the front of this backlog."""
        for queue, earlier_queue in zip(self._queues, earlier._queues, strict=True):
            earlier_queue.drop_popped()
            queue.recorded[: queue.head_index], queue.head_index = earlier_queue.recorded, 0
            queue.unrecorded.extendleft(reversed(earlier_queue.unrecorded))
        earlier._queues = [_RankQueue() for _ in range(RANK_COUNT)]

    def pop(self) -> OutboxMessage | None:
        """Pop the next event.

        Unrecorded events lead their rank, as a power failure would lose them.
        """
        for rank, queue in enumerate(self._queues):
            if queue.unrecorded:
                return queue.unrecorded.popleft()
            if len(queue):
                seq, created_s = queue.recorded[queue.head_index : queue.head_index + 2]
                queue.head_index += 2
                if queue.head_index > len(queue.recorded) / 2:
                    queue.drop_popped()
                return OutboxMessage(rank, None, created_s, int(seq))
        return None

    def get_head_creation_times_s(self) -> list[float]:
        """Return the creation time of the first event in each queue."""
        recorded = [
            queue.recorded[queue.head_index + 1]
            for queue in self._queues
            if queue.head_index < len(queue.recorded)
        ]
        return recorded + [
            queue.unrecorded[0].created_s for queue in self._queues if queue.unrecorded
        ]
