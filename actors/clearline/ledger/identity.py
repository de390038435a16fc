"""An `inferenceId` follows from what was judged and by what, so a repeat gets the same one."""

import base64
import hashlib


def capture_key(route: str, capture_id: str, digest: str, rules_digest: str | None) -> str:
    return _derive(b"1", route.encode(), capture_id.encode(), digest=digest, rules=rules_digest)


def content_key(route: str, path: bytes, sha256: str, digest: str, rules_digest: str | None) -> str:
    return _derive(b"2", route.encode(), path, sha256.encode(), digest=digest, rules=rules_digest)


def _derive(*subject: bytes, digest: str, rules: str | None) -> str:
    key = b"|".join((*subject, digest.encode(), *([rules.encode()] if rules else [])))
    hashed = hashlib.blake2b(key, digest_size=16).digest()
    return base64.b32encode(hashed)[:26].decode().lower()
