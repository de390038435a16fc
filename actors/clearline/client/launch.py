"""Starting a site's scheduler on the Ray that this process is attached to."""

import os
import secrets
from pathlib import Path
from typing import Any

import ray
from ray.exceptions import ActorAlreadyExistsError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from clearline.errors import ClearlineError
from clearline.scheduler.actor import SchedulerActor
from clearline.scheduler.context import Launch
from clearline.site.attach import NAMESPACE
from clearline.site.config import SiteConfig
from clearline.site.processes import actor_options
from clearline.transport import Handle, scheduler_name

_HEAD = "node:__internal_head__"


def launch(
    config: SiteConfig, site_file: Path, address: str | None, *, detached: bool = False
) -> Handle:
    """The scheduler lives on the head, with the state directory. It starts every other actor."""
    name = scheduler_name(config.name)
    nodes = ray.nodes()  # type: ignore[no-untyped-call]
    head = next(node for node in nodes if node["Alive"] and _HEAD in node["Resources"])
    template: Any = ray.remote(SchedulerActor)
    options = actor_options() | {
        "name": name,
        "namespace": NAMESPACE,
        "lifetime": "detached" if detached else None,
        "scheduling_strategy": NodeAffinitySchedulingStrategy(head["NodeID"], soft=False),
    }
    # Clients find the cluster again by this, so it may not be `auto`.
    address = address and ray.get_runtime_context().gcs_address
    record = Launch(secrets.token_hex(8), os.path.abspath(site_file), config, address)
    try:
        scheduler: Handle = template.options(**options).remote(name, record)
    except ActorAlreadyExistsError:
        raise ClearlineError(
            "SITE_RUNNING", f"{config.name} already runs on this cluster; `clearline stop` ends it"
        ) from None
    return scheduler
