"""How an HTTP client, and the server's log, learn of a request's notices."""

from collections.abc import Sequence

from lockstep.protos.notices import NoticeLog

HEADER = "X-Lockstep-Notice"


class HttpNotices:
    """One door's notices."""

    def __init__(self) -> None:
        self._log = NoticeLog()

    def headers(self, notices: Sequence[str]) -> dict[str, str]:
        """The header that carries these `sendable` notices. New ones are logged."""
        self._log.add(notices)
        return {HEADER: "; ".join(notices)} if notices else {}
