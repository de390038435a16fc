"""Reading a secret at the moment it is needed."""

import os

from clearline.errors import UsageError
from clearline.site.config import Secret

MAX_BYTES = 2**16 - 1  # what MQTT allows a password


def reveal(secret: str | Secret) -> bytes:
    if isinstance(secret, str):
        return secret.encode()
    place = f"the file {secret.file}" if secret.file else f"the variable {secret.env}"
    try:
        value = _read(secret)
    except (OSError, KeyError):
        raise UsageError("SECRET_UNAVAILABLE", f"cannot read a secret from {place}") from None
    if len(value) > MAX_BYTES:
        raise UsageError("SECRET_UNAVAILABLE", f"{place} holds over {MAX_BYTES:,} bytes")
    return value


def _read(secret: Secret) -> bytes:
    if secret.file:
        with secret.file.open("rb") as file:
            return file.read(MAX_BYTES + 1)
    return os.environb[os.fsencode(secret.env or "")]
