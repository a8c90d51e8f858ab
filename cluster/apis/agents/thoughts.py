"""The opaque form in which a thought travels to a client and back.

It is an encoding and no cipher. A client could write any thought into a chat anyway, and with no
secret to keep, a thought outlives a restart and moves between clusters.
"""

import base64

_PREFIX = "lockstep1:"


def pack(thought: str) -> str:
    return _PREFIX + base64.b64encode(thought.encode()).decode()


def unpack(packed: str) -> str | None:
    """None for what `pack` did not make, such as another provider's encrypted thought."""
    if not packed.startswith(_PREFIX):
        return None
    try:
        return base64.b64decode(packed.removeprefix(_PREFIX), validate=True).decode()
    except ValueError:
        return None
