"""The router's books on a door in another process: what it has running, and what it is owed."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence

from lockstep.cluster.router.decisions.register import Register
from lockstep.protos.tokens.sequences import SequenceUpdate, Submission, TokenBackend
from lockstep.workers.group.stream import merge_steps

# A door is sent this many batches ahead of its reading. Past them its updates are merged, as a
# group's are for the router, so a slow door holds up no other and no backlog builds up.
BATCH_WINDOW = 4
_UNMERGED_UPDATES = 4096


class DoorAccount:
    """One life of one door. `wake` asks for a call of `next_batch`, once no sink is running."""

    def __init__(self, number: int, register: Register, wake: Callable[[], object]) -> None:
        self.number = number
        self.highest_id = 0
        self._register = register
        self._wake = wake
        self._live: dict[int, TokenBackend] = {}
        self._updates: list[SequenceUpdate] = []
        self._is_awake = False
        self._credit = BATCH_WINDOW
        self._merged: int | None = None  # how many updates the last merge left, while they are held

    def submit(
        self, backend: TokenBackend, submissions: Sequence[Submission], admitted: bool
    ) -> None:
        """As `TokenBackend.submit`."""
        ids = [submission.sequence_id for submission in submissions]
        self.highest_id = max(self.highest_id, *ids)
        backend.submit(submissions, self._take, admitted=admitted)
        self._live.update(dict.fromkeys(ids, backend))

    def abort(self, sequence_ids: Iterable[int]) -> None:
        """As `TokenBackend.abort`, but that the door drops what is already on its way."""
        by_backend = defaultdict(list)
        for sequence_id in sequence_ids:
            if (backend := self._live.pop(sequence_id, None)) is not None:
                by_backend[backend].append(sequence_id)
        for backend, ids in by_backend.items():
            backend.abort(ids)

    def next_batch(self, *, is_last: bool = False) -> Sequence[SequenceUpdate]:
        """The updates to send now, if any. The last before an edition goes waits for no credit."""
        self._is_awake = False
        updates = self._updates
        if not updates:
            return ()
        if self._credit <= 0 and not is_last:
            self._merged = self._merged or 0
            if len(updates) > 2 * self._merged + _UNMERGED_UPDATES:
                self._updates = list(merge_steps([updates, ()]))
                self._merged = len(self._updates)
            return ()
        was_held, self._merged, self._updates = self._merged is not None, None, []
        self._credit -= 1
        return merge_steps([updates, ()]) if was_held else updates

    def acknowledge(self, batches: int) -> None:
        """The door has read so many more."""
        self._credit += batches
        if self._updates:
            self._ask_to_send()

    def lose(self) -> None:
        """The door is gone, and its clients with it: free their seats, ids and places."""
        self.abort(list(self._live))
        self._updates = []
        self._register.lose_door(self.number)

    def _take(self, update: SequenceUpdate) -> None:
        self._updates.append(update)
        if update.finish is not None:
            del self._live[update.sequence_id]
        if not self._is_awake:
            self._ask_to_send()

    def _ask_to_send(self) -> None:
        self._is_awake = True
        self._wake()
