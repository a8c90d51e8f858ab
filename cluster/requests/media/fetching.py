"""A picture's bytes from a web server that the operator has allowed."""

import asyncio
from collections.abc import Collection, Sequence

import aiohttp
from yarl import URL

from lockstep.cluster.requests.media import limits
from lockstep.cluster.requests.media.files import Allowance
from lockstep.cluster.requests.media.options import DOMAINS_FLAG, host_and_port
from lockstep.protos.errors import InvalidRequestError
from lockstep.protos.media.parts import invalid_picture
from lockstep.protos.version import VERSION

_CONNECTIONS = 8  # of one request
_REDIRECTS = (301, 302, 303, 307, 308)
_HEADERS = {
    "Accept": "image/jpeg, image/png, image/webp, image/gif, */*;q=0.1",
    "Accept-Encoding": "identity",  # a compressed reply could unpack to any size
    "User-Agent": f"lockstep/{VERSION}",
}


class Fetcher:
    """Every URL, and every URL that one leads to, must be on one of the allowed hosts."""

    def __init__(self, domains: Collection[str]) -> None:
        self._allowed = frozenset(map(host_and_port, domains))

    def checked(self, path: str, text: str, after: URL | None = None) -> URL:
        """`text` as a URL that may be fetched. It is a redirect if it comes `after` another.

        The very object that is checked is what is fetched, so no second parser can disagree. An
        error names only the host, since the rest of a URL may hold a secret.
        """
        verb = "is" if after is None else "redirects to"
        try:
            url = URL(text) if after is None else after.join(URL(text))
            host, port = url.raw_host, url.port
        except ValueError:
            raise invalid_picture(path, f"{verb} a malformed URL") from None
        if url.scheme not in ("http", "https") or not host:
            raise invalid_picture(path, f"{verb} a URL that is not http or https")
        if self._allowed.isdisjoint([(host, None), (host, port)]):
            where = f"{host[:100]!r}, port {port}"
            raise invalid_picture(path, f"{verb} a URL on {where}, which is not in {DOMAINS_FLAG}")
        return url

    async def fetch(self, urls: Sequence[tuple[str, URL]], allowance: Allowance) -> list[bytes]:
        """The files at these checked URLs, each of which comes with its part's path."""
        deadline = asyncio.get_running_loop().time() + limits.FETCH_TIMEOUT_S
        async with aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=_CONNECTIONS),
            cookie_jar=aiohttp.DummyCookieJar(),
            headers=_HEADERS,
            auto_decompress=False,
        ) as session:
            try:
                async with asyncio.TaskGroup() as group:
                    tasks = [
                        group.create_task(self._fetch(session, path, url, allowance, deadline))
                        for path, url in urls
                    ]
            except ExceptionGroup as failures:
                raise failures.exceptions[0] from None
        return [task.result() for task in tasks]

    async def _fetch(
        self,
        session: aiohttp.ClientSession,
        path: str,
        url: URL,
        allowance: Allowance,
        deadline: float,
    ) -> bytes:
        try:
            async with asyncio.timeout_at(deadline):
                for _ in range(1 + limits.MAX_REDIRECTS):
                    async with session.get(url, allow_redirects=False) as reply:
                        if reply.status not in _REDIRECTS or "Location" not in reply.headers:
                            return await _body(path, reply, allowance)
                        url = self.checked(path, reply.headers["Location"], after=url)
            reason = f"it redirects more than {limits.MAX_REDIRECTS} times"
        except InvalidRequestError:
            raise
        except TimeoutError:
            reason = f"it took over {limits.FETCH_TIMEOUT_S:g} s"
        except (aiohttp.ClientError, OSError, ValueError) as error:
            reason = f"the connection failed ({type(error).__name__})"
        raise invalid_picture(path, f"could not be fetched from {url.raw_host}: {reason}")


async def _body(path: str, reply: aiohttp.ClientResponse, allowance: Allowance) -> bytes:
    if reply.status != 200:
        problem = f"could not be fetched from {reply.url.raw_host}: it answered {reply.status}"
        raise invalid_picture(path, problem)
    allowance.spend(path, 0, in_file=reply.content_length)
    data = bytearray()
    async for chunk in reply.content.iter_any():
        allowance.spend(path, len(chunk), in_file=len(data) + len(chunk))
        data += chunk
    return bytes(data)
