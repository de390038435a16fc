"""What only the console asks for."""

from clearline.scheduler.verbs.base import VerbGroup


class ConsoleVerbs(VerbGroup):
    pass
