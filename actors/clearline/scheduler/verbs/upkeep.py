"""Looking after the ledger."""

from clearline.scheduler.verbs.base import VerbGroup


class UpkeepVerbs(VerbGroup):
    pass
