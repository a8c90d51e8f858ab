"""How fingerprints are spelled and combined. `workers/loading/version.py` says what goes in one."""

import hashlib
import json
from collections.abc import Iterable
from functools import lru_cache

# This ends a fingerprint under which equal requests may still get different bits.
_VARIES = "_varies"


def spell(parts: object, repeatable: bool) -> str:
    """The fingerprint of this JSON value."""
    digest = hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()
    return f"fp_{digest:.16}{'' if repeatable else _VARIES}"


def is_repeatable(fingerprint: str) -> bool:
    """Whether a request always gets the same bits under this fingerprint."""
    return bool(fingerprint) and not fingerprint.endswith(_VARIES)


def shared_by(fingerprints: Iterable[str]) -> str:
    """The fingerprint of work that any of these may have done: theirs, if they all agree."""
    distinct = sorted(set(fingerprints))
    return distinct[0] if len(distinct) == 1 else spell(distinct, repeatable=False)


@lru_cache(1024)
def with_adapter(fingerprint: str, adapter_digest: str) -> str:
    """The fingerprint of a model with a LoRA adapter, which is further weights."""
    return spell({"base": fingerprint, "adapter": adapter_digest}, is_repeatable(fingerprint))
