"""Where each kind of message travels."""

import re
import uuid

from clearline.site.config import Camera

COMPONENT = "image-processor"

_ROOT = "ecv1"
_MAX_REPLY_BYTES = 256
_MAX_REPLY_LEVELS = 32  # brokers hang up on a client that publishes to a very deep topic


class Topics:
    def __init__(self, device: str, site: str | None = None) -> None:
        self.hierarchy = {"site": site, "device": device} if site else {"device": device}
        path = "/".join(self.hierarchy.values())
        levels = [{"level": level, "value": value} for level, value in self.hierarchy.items()]
        self.identity = {"hier": levels, "path": path, "component": COMPONENT}
        self._device = f"{_ROOT}/{path}"
        self._own = f"{self._device}/{COMPONENT}"
        self.state = f"{self._own}/state"
        self.config = f"{self._own}/cfg"
        self.republish_state = f"{self._device}/_bcast/cmd/republish-state"
        self.broadcasts = (self.republish_state, f"{self._device}/_bcast/cmd/republish-cfg")
        self.command_filters = (f"{self._own}/cmd/#", f"{self._own}/+/cmd/#")
        own = re.escape(self._own)
        self._command = re.compile(rf"{own}/(?:(?P<route>[^/]+)/)??cmd/(?P<verb>.+)")
        self._published = re.compile(
            rf"{own}/(state|cfg|metric/.+|([^/]+/)?evt/.+|[^/]+/(data/.+|app/inference/result))"
            rf"|{re.escape(self._device)}/.+/cmd/sb/capture-status"
        )

    def result(self, route: str) -> str:
        return f"{self._own}/{route}/app/inference/result"

    def signal(self, route: str, signal_id: str) -> str:
        return f"{self._own}/{route}/data/{signal_id}"

    def event(self, route: str | None, severity: str, kind: str) -> str:
        scope = f"{self._own}/{route}" if route else self._own
        return f"{scope}/evt/{severity}/{kind}"

    def metric(self, group: str) -> str:
        return f"{self._own}/metric/{group}"

    def captured(self, camera: Camera) -> str:
        return f"{self._device}/{camera.component}/{camera.instance}/app/image/captured"

    def capture_status(self, camera: Camera) -> str:
        return f"{self._device}/{camera.component}/{camera.instance}/cmd/sb/capture-status"

    def inbox(self, route: str) -> str:
        """For answers to a route's requests. It never changes, since the broker's session lasts."""
        return f"edgecommons/reply-{uuid.uuid5(uuid.NAMESPACE_URL, f'{self._own}/{route}')}"

    def command(self, topic: str) -> tuple[str | None, str] | None:
        """The route, if any, and the verb."""
        found = self._command.fullmatch(topic)
        return found and (found["route"], found["verb"])

    def is_output(self, topic: str) -> bool:
        """A wide trigger filter hears these too, and a site must not answer itself."""
        return self._published.fullmatch(topic) is not None


def can_carry_reply(topic: str) -> bool:
    """Whether a stranger may have us publish there, with our credentials."""
    return (
        topic.isprintable()
        and 0 < len(topic.encode()) <= _MAX_REPLY_BYTES
        and topic.count("/") < _MAX_REPLY_LEVELS
        and not ("+" in topic or "#" in topic or topic.startswith("$"))
        and topic.partition("/")[0] != _ROOT
    )
