"""How an HTTP client, and the server's log, learn of a request's notices."""

from collections.abc import Sequence

from lockstep.cluster.apis.core.unknown import Ignored, refuse_any
from lockstep.protos.text.notices import NoticeLog

HEADER = "X-Lockstep-Notice"


class HttpNotices:
    """One door's notices."""

    def __init__(self, strict_fields: bool) -> None:
        self._strict_fields = strict_fields
        self._log = NoticeLog()

    def check(self, ignored: Ignored) -> None:
        """Under `--strict-fields`, refuse a body that has a field which would be ignored."""
        if self._strict_fields:
            refuse_any(ignored)

    def headers(self, notices: Sequence[str]) -> dict[str, str]:
        """The header that carries these `sendable` notices. New ones are logged."""
        self._log.add(notices)
        return {HEADER: "; ".join(notices)} if notices else {}
