"""What the doors report of one name. It counts only once they follow its latest listing."""

from collections.abc import Callable

from lockstep.cluster.polling import wait_until
from lockstep.cluster.supervision.models.edition import Edition
from lockstep.cluster.supervision.services.router import RouterService
from lockstep.cluster.views import DirectoryView, Listing

LOOK_INTERVAL_S = 0.1


class DoorWatch:
    """A report from before the doors heard of a change could miss a call that they then let in."""

    def __init__(self, router: RouterService) -> None:
        self.listed: Listing | None = None  # the latest that was sent to them
        self._serial = 0  # of the roster that first had it
        self._router = router

    def note_listed(self, listing: Listing | None, serial: int) -> None:
        if listing != self.listed:
            self.listed, self._serial = listing, serial

    def view(self) -> DirectoryView | None:
        """The doors' view, if they follow the latest listing."""
        view = self._router.view
        return view.doors if view and view.doors.serial >= self._serial else None

    def calls(self, edition: Edition) -> int | None:
        """How many are unfinished on this edition, if that is known."""
        doors = self.view()
        return None if doors is None else doors.calls.get(edition.number, 0)

    async def until(self, condition: Callable[[], bool], timeout_s: float) -> bool:
        """Keep asking for new reports, and say whether the condition came true in time."""
        return await wait_until(condition, timeout_s, LOOK_INTERVAL_S, self._router.refresh)
