"""Reading a secret at the moment it is needed."""

import os

from clearline.errors import UsageError
from clearline.site.config import Secret


def reveal(secret: str | Secret) -> bytes:
    if isinstance(secret, str):
        return secret.encode()
    try:
        if secret.file:
            return secret.file.read_bytes()
        return os.environb[os.fsencode(secret.env or "")]
    except (OSError, KeyError):
        place = f"the file {secret.file}" if secret.file else f"the variable {secret.env}"
        raise UsageError("SECRET_UNAVAILABLE", f"cannot read a secret from {place}") from None
