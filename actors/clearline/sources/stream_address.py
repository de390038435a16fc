"""Where a live source is, and how to name it without its password. Imports nothing heavy."""

import re

from clearline.errors import UsageError

MAX_ADDRESS_CHARACTERS = 4096

# Greedy, because people do not escape the `@` or `/` in a password.
# An address that was mistaken for a path has lost a slash, or never had a scheme.
_USER = re.compile(r"(?<=://).*@|(?<=:/)(?!/)[^:]*:.*@|^[^/]*:[^/]*@", re.DOTALL)
# Some cameras take credentials in the path or the query.
_PARAMETER = re.compile(r"((?:pass|pwd|token|secret|key|auth|jwt)[a-z_]*=)[^&]*", re.IGNORECASE)
_CAMERA = re.compile(r"stream:(?:camera|video)?([0-9]{1,4})")


def is_live(source: str) -> bool:
    return source.startswith("stream:") or "://" in source


def without_secrets(source: str) -> str:
    if len(source) > MAX_ADDRESS_CHARACTERS:  # searching it would take too long
        return f"a name of {len(source):,} characters"
    return _PARAMETER.sub(r"\1***", _USER.sub("***@", source))


class StreamAddress:
    def __init__(self, source: str) -> None:
        self.name = without_secrets(source)
        scheme, _, rest = source.partition("://")
        camera = _CAMERA.fullmatch(source)
        self.is_camera = bool(camera)
        if camera:
            self.location = f"/dev/video{int(camera[1])}"
        elif len(source) > MAX_ADDRESS_CHARACTERS:
            raise self._refusal(f"an address has at most {MAX_ADDRESS_CHARACTERS:,}")
        elif not source.isprintable():  # FFmpeg would cut it at a NUL, and send a line break on
            raise self._refusal("an address has no line break or other control character")
        elif scheme.lower() != "rtsp" or not rest:
            raise self._refusal("a live source is rtsp://HOST/PATH or stream:cameraN")
        elif re.search(r"[/?#\s].*@", rest):
            # FFmpeg would take a part of the credentials for the host, and look it up.
            raise self._refusal("percent-encode any / ? # or space in the password, and @ after it")
        else:
            self.location = f"rtsp://{rest}"

    def _refusal(self, advice: str) -> UsageError:
        return UsageError("SOURCE_INVALID", f"{self.name}: {advice}")
