"""Every verb, once. The client, the command line, the console and the bus are views of these."""

from clearline.scheduler.verbs.console import ConsoleVerbs
from clearline.scheduler.verbs.lifecycle import LifecycleVerbs
from clearline.scheduler.verbs.pipelines import PipelineVerbs
from clearline.scheduler.verbs.replay import ReplayVerbs
from clearline.scheduler.verbs.upkeep import UpkeepVerbs


class Verbs(ConsoleVerbs, PipelineVerbs, ReplayVerbs, UpkeepVerbs, LifecycleVerbs):
    pass
