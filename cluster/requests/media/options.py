"""The start-up options of pictures. Cheap to import, so flags are checked before any load."""

import re

from lockstep.protos.errors import ConfigError

DOMAINS_FLAG = "--allowed-media-domains"

_HOST = re.compile(r"([\w-]+(?:\.[\w-]+)*|\[[0-9a-fA-F:.]+\])(?::(\d{1,5}))?")


def host_and_port(entry: str) -> tuple[str, int | None]:
    """An allowed domain, spelled as a parsed URL spells its host. With no port it has them all."""
    from yarl import URL

    try:
        if (found := _HOST.fullmatch(entry)) and (host := URL(f"http://{entry}").raw_host):
            return host, None if found[2] is None else int(found[2])
    except ValueError:
        pass
    raise ConfigError(
        "allowed_media_domains: expected a host such as images.example.com or 10.0.0.5:9000, "
        f"with no scheme, path or wildcard; got {entry!r:.200}"
    )
