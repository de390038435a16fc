"""Ray's own command, made to contact no outside host. It starts the nodes of a cluster.

python -m clearline.site.quiet_ray start --head --node-ip-address 10.0.0.1
python -m clearline.site.quiet_ray start --address 10.0.0.1:6379
"""

import os
from argparse import ArgumentParser
from pathlib import Path

from ray._private import services
from ray._raylet import node_ip_address_from_perspective  # type: ignore[attr-defined]
from ray.scripts import scripts

from clearline.site.processes import QUIET_RAY, skip_cloud_probe


def main() -> None:
    parser = ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--head", action="store_true")
    parser.add_argument("--address", default="127.0.0.1:6379")
    parser.add_argument("--node-ip-address")
    options, _ = parser.parse_known_args()
    # Even when told its address, Ray looks for it by a route to a public one.
    own = options.node_ip_address or node_ip_address_from_perspective(options.address)
    services.node_ip_address_from_perspective = lambda *_: own  # type: ignore[attr-defined]
    os.environ.update(QUIET_RAY)
    if options.head:
        skip_cloud_probe(Path.home())
    scripts.main()  # type: ignore[no-untyped-call]


if __name__ == "__main__":
    main()
