"""Makes the groups of an edition agree on whether they load its vision tower."""

import asyncio


class TowerChoice:
    """Only a load shows whether a tower fits, so the first groups try, and the rest are told.

    The choice never changes, so no later fault can take pictures from clients that have had them.
    """

    def __init__(self) -> None:
        self.wanted: bool | None = None  # None until it is made
        self.voters = 1  # the groups that must all have the tower for it to be kept
        self._made = asyncio.Event()

    async def settle(self, has_tower: bool) -> bool:
        """Count a group that has loaded. Wait for the other voters, and give the choice."""
        if self.wanted is None:
            self.voters -= 1
            if not (has_tower and self.voters):
                self.wanted = has_tower
                self._made.set()
        await self._made.wait()
        return bool(self.wanted)
