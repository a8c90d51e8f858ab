"""The API key, as both doors check it."""

import hashlib
import hmac

from lockstep.protos.errors import AuthenticationError, ConfigError


def check_key_text(key: str) -> str:
    """`key`, if a header can carry it. The error never shows it."""
    if not key or not all("!" <= character <= "~" for character in key):
        raise ConfigError("api_key must be printable ASCII with no spaces, and not empty")
    return key


class KeyCheck:
    """Admits holders of the key, or everyone when there is none."""

    def __init__(self, key: str | None) -> None:
        self._digest = None if key is None else _digest(check_key_text(key))

    def refusal(self, authorization: str | None) -> AuthenticationError | None:
        """Why this Authorization header does not admit its sender, if it does not."""
        if self._digest is None:
            return None
        scheme, _, key = (authorization or "").partition(" ")
        if scheme.lower() != "bearer":
            return AuthenticationError("an API key is required, as `Authorization: Bearer KEY`")
        # Comparing digests keeps the key's length out of the timing too.
        if not hmac.compare_digest(_digest(key.strip()), self._digest):
            return AuthenticationError("the API key is wrong")
        return None


def _digest(key: str) -> bytes:
    return hashlib.sha256(key.encode(errors="replace")).digest()
