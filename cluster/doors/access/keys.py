"""Who holds a key, and which rights they have. Both doors ask here."""

import hashlib
from collections.abc import Mapping
from typing import NamedTuple

from lockstep.cluster.doors.access.rights import Right
from lockstep.protos.config import DoorConfig
from lockstep.protos.errors import AuthenticationError, ConfigError, PermissionDeniedError
from lockstep.protos.tenants import DEFAULT_TENANT, Owner, Tenant, TenantTable

Headers = Mapping[str, str | bytes]  # HTTP's or gRPC's, in which a name in lower case is found

_EVERY_RIGHT = frozenset(Right)
_TENANTS_RIGHTS = frozenset({Right.PUBLIC, Right.USE})
_NO_RIGHTS = frozenset({Right.PUBLIC})


def check_key_text(key: str, name: str = "api_key") -> str:
    """`key`, if a header can carry it. The error never shows it."""
    if not key or not all("!" <= character <= "~" for character in key):
        raise ConfigError(f"{name} must be printable ASCII with no spaces, and not empty")
    return key


def digest_of(key: str) -> bytes:
    """Keys are looked up by this alone, so the time that it takes tells nothing of any key."""
    return hashlib.sha256(key.encode(errors="replace")).digest()


class Caller(NamedTuple):
    """Whoever sent an HTTP request or an RPC."""

    tenant: Tenant
    rights: frozenset[Right]
    digest: bytes = b""  # as `Owner`'s

    @property
    def owner(self) -> Owner:
        return Owner(self.tenant.name, self.digest)


class Keyring:
    """Knows the admin key, the API key and the tenants' keys.

    The API key has every right, but for `ADMIN` if there is an admin key or a tenants file. With
    neither an API key nor such a file, everyone has what the API key would.
    """

    def __init__(self, config: DoorConfig) -> None:
        is_one_key = config.admin_key is None and config.tenants is None
        ordinary = _EVERY_RIGHT if is_one_key else _EVERY_RIGHT - {Right.ADMIN}
        is_open = config.api_key is None and config.tenants is None
        self._strangers_rights = ordinary if is_open else _NO_RIGHTS
        self._has_admin_key = config.admin_key is not None
        self._operators: dict[bytes, Caller] = {}
        for name, rights in (("api_key", ordinary), ("admin_key", _EVERY_RIGHT)):
            if (key := getattr(config, name)) is not None:
                if (digest := digest_of(check_key_text(key, name))) in self._operators:
                    raise ConfigError("api_key and admin_key must differ")
                self._operators[digest] = Caller(DEFAULT_TENANT, rights, digest)
        self.set_tenants(config.tenants or TenantTable())

    def set_tenants(self, table: TenantTable) -> None:
        """Admit these tenants from now on. Requests in flight go on as they were admitted."""
        self._callers = self._operators | {
            digest: Caller(tenant, _TENANTS_RIGHTS) for digest, tenant in table.by_digest.items()
        }

    def admit(self, headers: Headers, need: Right | None) -> Caller:
        """The sender, if they have this right. None is the need of what is not listed."""
        digests = [digest_of(key) for key in _keys_in(headers)]
        known = next((self._callers[d] for d in digests if d in self._callers), None)
        # On an open server, each sender owns what was stored with the key that it chose.
        caller = known or Caller(DEFAULT_TENANT, self._strangers_rights, next(iter(digests), b""))
        if need in caller.rights:
            return caller
        if known is None and (need is not None or caller.rights is _NO_RIGHTS):
            whose = "admin" if need is Right.ADMIN and self._has_admin_key else "API"
            ways = "`Authorization: Bearer KEY` or `x-api-key: KEY`"
            raise AuthenticationError(
                f"the {whose} key is wrong" if digests else f"an {whose} key is required, as {ways}"
            )
        if need is None:
            raise PermissionDeniedError("no key may call this, since it has no entry in the rights")
        keys = "--admin-key" if need is Right.ADMIN else "--admin-key or --api-key"
        raise PermissionDeniedError(
            f"this key may not {need.value}: that takes the server's {keys}"
        )


def _keys_in(headers: Headers) -> list[str]:
    """Anthropic's clients send both headers if they are given both a key and a token."""
    scheme, _, bearer = str(headers.get("authorization", "")).partition(" ")
    keys = [bearer.strip()] if scheme.lower() == "bearer" else []
    return [*keys, str(headers["x-api-key"]).strip()] if "x-api-key" in headers else keys
