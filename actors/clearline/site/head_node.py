"""Ray's head node, cut down to what one site on one machine needs."""

import os
from typing import Any

from ray._private.node import Node
from ray._private.parameter import RayParams
from ray._private.resource_isolation_config import ResourceIsolationConfig

from clearline.site.endpoint import Endpoint

LOOPBACK = "127.0.0.1"
OBJECT_STORE_BYTES = 512 * 2**20  # only images in flight pass through it

_SYSTEM_CONFIG: dict[str, Any] = {
    # The monitor kills whichever actor is at hand when a stranger takes the memory.
    "memory_monitor_refresh_ms": 0,
    # Every worker is an actor with a process of its own.
    "enable_worker_prestart": False,
    "prestart_worker_first_driver": False,
    # The owner watches the processes, so a machine that stalls is never taken for dead.
    "health_check_failure_threshold": 1000,
    # Bookkeeping for tasks and for other nodes, of which there are none.
    "task_events_report_interval_ms": 0,
    "event_stats": False,
    "raylet_report_resources_period_milliseconds": 1000,
    "gcs_pull_resource_loads_period_milliseconds": 10_000,
    "debug_dump_period_milliseconds": 60_000,
}


class HeadNode(Node):
    """`ray.init` would add an autoscaler, and wait for the dashboard before taking any work."""

    def __init__(self, temp_dir: str, actors_home: str) -> None:
        parameters = RayParams(
            node_ip_address=LOOPBACK,
            dashboard_host=LOOPBACK,
            dashboard_port=None,  # the first free one from 8265
            dashboard_agent_listen_port=0,
            object_store_memory=OBJECT_STORE_BYTES,
            temp_dir=temp_dir,
            no_monitor=True,
            env_vars={"HOME": actors_home},
            resource_isolation_config=ResourceIsolationConfig(enable_resource_isolation=False),
            _system_config=_SYSTEM_CONFIG,
        )
        super().__init__(parameters, head=True, shutdown_at_exit=False, ray_init_cluster=True)

    def start_api_server(self, **_: Any) -> None:
        """Left for `start_dashboard`."""

    def start_dashboard(self) -> str | None:
        """Its address, or None if it failed: a site runs well enough without it."""
        os.nice(5)
        # It leaves a temporary folder behind whenever it is killed, and sessions are pruned.
        os.environ["TMPDIR"] = self.get_session_dir_path()  # type: ignore[no-untyped-call]
        super().start_api_server(include_dashboard=True, raise_on_failure=False)
        return f"http://{self.webui_url}" if self.webui_url else None

    def endpoint(self, dashboard_url: str | None = None) -> Endpoint:
        pids = {name: self.all_processes[name][0].process.pid for name in ("gcs_server", "raylet")}
        return Endpoint(self.gcs_address, self.metrics_export_port, pids, dashboard_url)
