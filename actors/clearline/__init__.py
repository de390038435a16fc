"""Durable image inference on Ray."""

import os

# Both libraries contact outside hosts unless told otherwise before they are first imported.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
