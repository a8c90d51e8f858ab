"""Which web pages may read our replies."""

from collections.abc import Sequence

from aiohttp import web

from lockstep.cluster.doors.http import notices, request_ids

_EXPOSED = f"{request_ids.HEADER}, Request-Id, Retry-After, {notices.HEADER}"


class Cors:
    """Allows the listed origins, or all with "*". Cookies are never allowed."""

    def __init__(self, origins: Sequence[str]) -> None:
        self._origins = frozenset(origin.rstrip("/") for origin in origins)

    def preflight(self, request: web.Request) -> web.Response | None:
        """The answer to an allowed page's preflight, which carries no API key."""
        is_preflight = "Access-Control-Request-Method" in request.headers
        if request.method != "OPTIONS" or not is_preflight or not self._allowed(request):
            return None
        asked = request.headers.get("Access-Control-Request-Headers", "")
        headers = {
            "Access-Control-Allow-Methods": "GET, POST, DELETE",
            "Access-Control-Allow-Headers": asked if asked.isascii() else "",
            "Access-Control-Max-Age": "600",
        }
        return web.Response(status=204, headers=headers)

    def mark(self, request: web.Request, response: web.StreamResponse) -> None:
        """Add the headers that let an allowed page read this reply."""
        if not self._origins:
            return
        response.headers["Vary"] = "Origin"
        if allowed := self._allowed(request):
            response.headers["Access-Control-Allow-Origin"] = allowed
            response.headers["Access-Control-Expose-Headers"] = _EXPOSED

    def _allowed(self, request: web.Request) -> str | None:
        origin = request.headers.get("Origin")
        if origin in self._origins:
            return origin
        return "*" if origin and "*" in self._origins else None
