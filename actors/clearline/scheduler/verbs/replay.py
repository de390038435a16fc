"""Past images through another model."""

from clearline.scheduler.verbs.base import VerbGroup


class ReplayVerbs(VerbGroup):
    pass
