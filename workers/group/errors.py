"""How a link between GPUs fails at start, and what the supervisor tries next. No torch."""

from typing import Literal

from lockstep.protos.errors import StartupError

# Each makes a group faster, and a group that does without it gives the same service.
Shortcut = Literal["peer_to_peer", "one_shot", "nccl_handover"]

DOING_WITHOUT: dict[Shortcut, str] = {
    "peer_to_peer": "without GPU peer-to-peer, which is slower. If that works, turn off PCIe ACS "
    "and the IOMMU, or set NCCL_P2P_DISABLE=1 to skip this wait",
    "one_shot": "with NCCL for every all-reduce, which is slower",
    "nccl_handover": "with the stages handing over through the host, which is slower",
}


class LinkError(StartupError):
    """A link failed its check. Doing without `suspect` may mend it, but only in new processes."""

    def __init__(self, message: str, link: str = "", suspect: Shortcut | None = None) -> None:
        super().__init__(message)
        self.link = link
        self.suspect = suspect


class LinkRetries:
    """The shortcuts that a group does without: at most one for each link that has failed."""

    def __init__(self) -> None:
        self._blamed: dict[str, Shortcut] = {}

    @property
    def without(self) -> frozenset[Shortcut]:
        return frozenset(self._blamed.values())

    def blame(self, error: LinkError) -> Shortcut | None:
        """The shortcut that the next start does without, or None if nothing is left to try."""
        is_new = error.suspect not in self.without
        self._blamed.pop(error.link, None)  # the link failed without it too, so it was innocent
        if error.suspect is None or not is_new:
            return None
        self._blamed[error.link] = error.suspect
        return error.suspect
