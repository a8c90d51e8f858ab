"""The API key, as both doors check it."""

import hashlib
import hmac
from collections.abc import Mapping

from lockstep.protos.errors import AuthenticationError, ConfigError

Headers = Mapping[str, str | bytes]  # HTTP's or gRPC's, in which a name in lower case is found


def check_key_text(key: str) -> str:
    """`key`, if a header can carry it. The error never shows it."""
    if not key or not all("!" <= character <= "~" for character in key):
        raise ConfigError("api_key must be printable ASCII with no spaces, and not empty")
    return key


class KeyCheck:
    """Admits holders of the key, or everyone when there is none."""

    def __init__(self, key: str | None) -> None:
        self._digest = None if key is None else _digest(check_key_text(key))

    def refusal(self, headers: Headers) -> AuthenticationError | None:
        """Why these headers do not admit their sender, if they do not."""
        if self._digest is None:
            return None
        if not (keys := _keys_in(headers)):
            ways = "`Authorization: Bearer KEY` or `x-api-key: KEY`"
            return AuthenticationError(f"an API key is required, as {ways}")
        # Comparing digests keeps the key's length out of the timing too.
        if not any(hmac.compare_digest(_digest(key), self._digest) for key in keys):
            return AuthenticationError("the API key is wrong")
        return None

    def holder(self, headers: Headers) -> bytes:
        """Tells admitted senders apart. On an open server, each has the key that it chose."""
        return self._digest or _digest(next(iter(_keys_in(headers)), ""))


def _keys_in(headers: Headers) -> list[str]:
    """Anthropic's clients send both headers if they are given both a key and a token."""
    scheme, _, bearer = str(headers.get("authorization", "")).partition(" ")
    keys = [bearer.strip()] if scheme.lower() == "bearer" else []
    return [*keys, str(headers["x-api-key"]).strip()] if "x-api-key" in headers else keys


def _digest(key: str) -> bytes:
    return hashlib.sha256(key.encode(errors="replace")).digest()
