"""Every verb, once. The client, the command line, the console and the bus are views of these."""

from clearline.scheduler.verbs.console import ConsoleVerbs
from clearline.scheduler.verbs.leases import LeaseVerbs
from clearline.scheduler.verbs.lifecycle import LifecycleVerbs
from clearline.scheduler.verbs.pipelines import PipelineVerbs
from clearline.scheduler.verbs.replay import ReplayVerbs


class Verbs(ConsoleVerbs, LeaseVerbs, PipelineVerbs, ReplayVerbs, LifecycleVerbs):
    """The actor calls these by name."""
