"""Background pipelines."""

from clearline.scheduler.verbs.base import VerbGroup


class PipelineVerbs(VerbGroup):
    pass
