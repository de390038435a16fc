"""Reading a secret at the moment it is needed."""

import os

from clearline.errors import UsageError
from clearline.files import read_within
from clearline.site.config import Secret

MAX_BYTES = 2**16 - 1  # what MQTT allows a password


def reveal(secret: str | Secret) -> bytes:
    if isinstance(secret, str):
        return secret.encode()
    place = f"the file {secret.file}" if secret.file else f"the variable {secret.env}"
    variable = os.fsencode(secret.env or "")
    try:
        value = read_within(secret.file, MAX_BYTES) if secret.file else os.environb[variable]
    except (OSError, KeyError):
        raise UsageError("SECRET_UNAVAILABLE", f"cannot read a secret from {place}") from None
    if value is None or len(value) > MAX_BYTES:
        raise UsageError("SECRET_UNAVAILABLE", f"{place} holds over {MAX_BYTES:,} bytes")
    return value
