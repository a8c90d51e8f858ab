"""Notices: sentences that name a part of a request which was served without that part's effect."""

import logging
import sys
import warnings
from collections.abc import Iterable

logger = logging.getLogger(__name__)

MAX_NOTICE_CHARS = 400
# nginx refuses a reply whose headers pass 4 KiB, and gRPC clients one whose metadata passes 8.
MAX_TOTAL_CHARS = 2000
MAX_LOGGED_NOTICES = 1000


class RequestWarning(UserWarning):
    """A request was served, but a part of it had no effect."""


def sendable(notices: Iterable[str]) -> tuple[str, ...]:
    """Each notice once, in printable ASCII and within the limits. The last counts any left out."""
    distinct = dict.fromkeys(map(_printable, notices))
    kept: list[str] = []
    room = MAX_TOTAL_CHARS
    for notice in distinct:
        room -= len(notice) + 32  # gRPC counts 32 bytes more for each entry
        if room < 0:
            return (*kept, f"and {len(distinct) - len(kept)} more")
        kept.append(notice)
    return tuple(kept)


def warn_of(notices: Iterable[str]) -> None:
    """Issue a `RequestWarning` for each notice, at the line that called into Lockstep."""
    for notice in notices:
        frame, level = sys._getframe(), 1
        while frame.f_back and frame.f_globals.get("__name__", "").startswith("lockstep."):
            frame, level = frame.f_back, level + 1
        warnings.warn(notice, RequestWarning, stacklevel=level)


class NoticeLog:
    """Logs each notice once. Clients choose the words, so it stops at `MAX_LOGGED_NOTICES`."""

    def __init__(self) -> None:
        self._logged: set[str] = set()

    def add(self, notices: Iterable[str]) -> None:
        """Take one request's `sendable` notices."""
        for notice in notices:
            if notice not in self._logged and len(self._logged) < MAX_LOGGED_NOTICES:
                self._logged.add(notice)
                logger.warning("A request was served with a notice: %s", notice)
                if len(self._logged) == MAX_LOGGED_NOTICES:
                    logger.warning("After %d notices, no more are logged", MAX_LOGGED_NOTICES)


def _printable(notice: str) -> str:
    start = notice[: MAX_NOTICE_CHARS + 1]
    text = "".join(c if " " <= c <= "~" else c.encode("unicode_escape").decode() for c in start)
    return text.strip() if len(text) <= MAX_NOTICE_CHARS else text[: MAX_NOTICE_CHARS - 3] + "..."
