"""Durable image inference on Ray."""

import os
from importlib import import_module
from typing import TYPE_CHECKING

# Both libraries contact outside hosts unless told otherwise before they are first imported.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ["RAY_USAGE_STATS_ENABLED"] = "0"

if TYPE_CHECKING:
    from clearline.client.adapters import INPUT_ADAPTERS, RESULT_ADAPTERS, prepare_image
    from clearline.client.model_bundle import ModelBundle
    from clearline.client.site import Site, connect
    from clearline.errors import ClearlineError
    from clearline.results import Result

__all__ = [
    "INPUT_ADAPTERS",
    "RESULT_ADAPTERS",
    "ClearlineError",
    "ModelBundle",
    "Result",
    "Site",
    "connect",
    "prepare_image",
]

_HOMES = {
    "INPUT_ADAPTERS": "client.adapters",
    "RESULT_ADAPTERS": "client.adapters",
    "prepare_image": "client.adapters",
    "ModelBundle": "client.model_bundle",
    "Site": "client.site",
    "connect": "client.site",
    "ClearlineError": "errors",
    "Result": "results",
}


def __getattr__(name: str) -> object:
    """Import on first use, so that the command line and each actor load only what they need."""
    if name not in _HOMES:
        raise AttributeError(f"module 'clearline' has no attribute {name!r}")
    return getattr(import_module(f"clearline.{_HOMES[name]}"), name)
