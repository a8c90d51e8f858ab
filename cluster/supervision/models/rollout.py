"""The steps of a rollout, with no Ray and no clock: time is an argument."""

from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from lockstep.cluster.views import Census

# Once the other edition has given up all of its room, Ray gets this long to hand it over.
LAST_ROOM_WAIT_S = 30.0

Step = Literal["starting", "pausing", "swapping", "draining", "done"]


class Side(NamedTuple):
    """One edition as the supervisor sees it."""

    census: Census = Census()
    calls: int | None = 0  # None until the doors are known to follow the latest aim
    room_wait_s: float = 0.0  # how long a group of it waits before Ray is taken to have no room


class Aim(NamedTuple):
    """What the supervisor is to bring about."""

    old_groups: int
    new_groups: int
    to_new: bool  # which edition takes new calls
    held: bool  # they wait for now


@dataclass
class _Handover:
    """Moves a model from one edition's groups to another's. A rollback is one in reverse.

    The source gives up a group only when the target can get no further without its room. It keeps
    its last one for as long as it has calls, since those may run on no other edition.
    """

    source_groups: int
    target_groups: int
    pause_s: float
    drain_s: float
    moved: bool = False
    whole: bool = False  # every group of the target has served, so a later loss is only a rebuild
    done: bool = False
    failure: str = ""
    paused: bool = False
    _since_s: float | None = None  # of the pause, or of the move
    _cramped_since_s: float | None = None

    @property
    def step(self) -> Step:
        if self.moved:
            return "done" if self.done else "draining"
        return "swapping" if not self.source_groups else "pausing" if self.paused else "starting"

    def advance(self, now_s: float, source: Side, target: Side) -> None:
        self.whole |= target.census.serving >= self.target_groups
        if target.census.error and not self.whole:
            self.failure = target.census.error
            return
        cramped_s = self._cramped_for(now_s, source.census, target.census)
        cramped = cramped_s is not None and cramped_s >= target.room_wait_s
        if self.moved:
            self._drain(now_s, source, cramped)
        elif self._may_move(target.census, cramped):
            self.moved, self.paused, self._since_s = True, False, now_s
        else:
            self._make_room(now_s, source, target.census, cramped)
        # A group that was shed just now has started the wait afresh.
        is_still_cramped = cramped and self._cramped_since_s is not None
        if is_still_cramped and not self.source_groups and (cramped_s or 0.0) >= LAST_ROOM_WAIT_S:
            self.failure = f"Ray has no room for {target.census.unplaced} of its groups"

    def _cramped_for(self, now_s: float, source: Census, target: Census) -> float | None:
        """How long nothing but a lack of room has stood in the target's way."""
        if self.whole or not target.unplaced or target.starting or source.leaving:
            self._cramped_since_s = None
            return None
        if self._cramped_since_s is None:
            self._cramped_since_s = now_s
        return now_s - self._cramped_since_s

    def _may_move(self, target: Census, cramped: bool) -> bool:
        """Without spare room, calls move at the halfway point, which keeps the most at work."""
        if self.whole or (target.serving and not self.source_groups):
            return True
        return cramped and target.serving >= self.source_groups > 0

    def _make_room(self, now_s: float, source: Side, target: Census, cramped: bool) -> None:
        if self.paused and self.source_groups:
            assert self._since_s is not None
            if target.starting:  # room has come from elsewhere
                self.paused = False
            elif source.calls == 0:
                self._shed()
            elif now_s - self._since_s >= self.pause_s:
                self.failure = (
                    f"there is no spare device, and the requests on the only group did not end "
                    f"in {self.pause_s:g} s"
                )
        elif cramped and self.source_groups > 1:
            self._shed()
        elif cramped and self.source_groups:
            self.paused, self._since_s = True, now_s

    def _drain(self, now_s: float, source: Side, cramped: bool) -> None:
        if self._since_s is None:
            self._since_s = now_s
        drained = source.calls == 0 or now_s - self._since_s >= self.drain_s
        if drained and self.whole:
            self.source_groups = 0
            self.done = not (source.census.groups or source.census.leaving)
        elif cramped and self.source_groups > (0 if drained else 1):
            self._shed()

    def _shed(self) -> None:
        self.source_groups -= 1
        self._cramped_since_s = None


class Rollout:
    """From the old edition to the new, or back again with a `cause`. Every call runs on one.

    `pause_s` bounds the wait for the calls on a lone group, while new calls are held behind them.
    `drain_s` bounds the wait for an edition's calls once new ones go elsewhere.
    """

    def __init__(self, old_groups: int, new_groups: int, pause_s: float, drain_s: float) -> None:
        self.cause = ""
        self._old_groups = old_groups
        self._limits = pause_s, drain_s
        self._handover = _Handover(old_groups, new_groups, *self._limits)
        self._forward = True
        self._proved = 0  # the new groups that served when it turned back

    @property
    def done(self) -> bool:
        return self._handover.done

    @property
    def step(self) -> str:
        """For `/status`."""
        return "rolling back" if self.cause else self._handover.step

    @property
    def aim(self) -> Aim:
        handover = self._handover
        held = handover.step in ("pausing", "swapping")
        if self._forward:
            return Aim(handover.source_groups, handover.target_groups, handover.moved, held)
        return Aim(handover.target_groups, handover.source_groups, not handover.moved, held)

    def advance(self, now_s: float, old: Side, new: Side) -> Aim:
        """Call this several times a second, each time after acting on the last aim."""
        self._handover.advance(now_s, *((old, new) if self._forward else (new, old)))
        if (failure := self._handover.failure) and not self.cause:
            self._turn_back(failure, new.census)
        elif failure and not self._forward:
            self._give_up(failure, old.census, new.census)
        elif failure:  # no way is left, so the groups are left to their own retries
            self._handover = replace(self._handover, moved=True, whole=True, failure="")
        return self.aim

    def _turn_back(self, cause: str, new: Census) -> None:
        before, self.cause, self._forward, self._proved = self._handover, cause, False, new.serving
        # The new groups that serve stay only if calls have reached them.
        kept = max(new.serving, 1) if before.moved else 0
        never_left = not before.moved and before.source_groups > 0
        self._handover = _Handover(kept, self._old_groups, *self._limits, moved=never_left)

    def _give_up(self, cause: str, old: Census, new: Census) -> None:
        """The way back has failed too, so the edition that last took calls is kept."""
        before = self._handover
        self.cause += f". The old edition did not come back whole either: {cause}"
        self._forward = not before.moved and self._proved > 0
        if self._forward:
            groups, serves = (old.serving, new.serving or self._proved), new.serving > 0
        else:
            groups, serves = (before.source_groups, self._old_groups), True
        self._handover = _Handover(*groups, *self._limits, moved=serves, whole=serves)
