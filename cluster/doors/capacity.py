"""How many connections a door may hold, so that clients never take the router's last descriptor."""

import resource

MAX_CONNECTIONS = 32_768
# These are for the streams to 256 groups, Ray's own sockets, files, and connections being closed.
RESERVED_DESCRIPTORS = 640
_MIN_CONNECTIONS = 16


def connections_per_door() -> int:
    """Each of the two doors gets half of what the process's limit on open files leaves."""
    limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    if limit == resource.RLIM_INFINITY:
        return MAX_CONNECTIONS
    return max(_MIN_CONNECTIONS, min(MAX_CONNECTIONS, (limit - RESERVED_DESCRIPTORS) // 2))
