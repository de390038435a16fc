"""Looking after the ledger."""

import asyncio
from pathlib import Path

from clearline.ledger.backup import back_up
from clearline.scheduler.verbs.base import VerbGroup


class UpkeepVerbs(VerbGroup):
    async def backup(self, target: Path) -> None:
        """On a connection of its own, so that the site works on meanwhile."""
        await asyncio.to_thread(back_up, self.config.paths.ledger, target)
