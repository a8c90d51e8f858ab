"""Seeds for requests that bring none."""

import hashlib


def arrival_seed(engine_seed: int, arrival: int) -> int:
    """The seed of the request with this arrival number, counted from 0. It is below 2**63."""
    digest = hashlib.blake2b(f"{engine_seed}:{arrival}".encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little") >> 1
