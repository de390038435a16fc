"""Models that clients hold, and the cells that they may call directly."""

from clearline.scheduler.verbs.base import VerbGroup


class LeaseVerbs(VerbGroup):
    pass
