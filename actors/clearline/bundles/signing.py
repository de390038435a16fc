"""Ed25519 signatures over a manifest's stored bytes, which in turn pin every file."""

import base64
import logging
import os
from contextlib import suppress
from pathlib import Path

from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey
from cryptography.hazmat.primitives.serialization import Encoding, PrivateFormat, PublicFormat

from clearline.bundles.contents import Front
from clearline.bundles.layout import MANIFEST
from clearline.bundles.pack import Draft
from clearline.errors import ModelError, UsageError
from clearline.site.config import Signing, TrustedKey
from clearline.site.secrets import reveal

ANY_KEY_ID = ""  # for a key given on the command line; a site file cannot spell it

log = logging.getLogger(__name__)


def check_signature(front: Front, signing: Signing) -> None:
    if front.signature is None:
        if signing.required:
            raise ModelError(
                "SIGNATURE_MISSING", "the bundle is unsigned; see `clearline bundle sign`"
            )
        return
    if signer(front, signing):
        return
    if front.name == MANIFEST and _candidates(front, signing):
        raise ModelError("BAD_SIGNATURE", f"{front.name} is not what the trusted key signed")
    why = f"the bundle is signed, but its key ({_key_id(front) or 'unnamed'!r}) is not trusted"
    if signing.required:
        raise ModelError("UNTRUSTED_KEY", why)
    log.warning("%s, so the signature is unchecked", why)


def signer(front: Front, signing: Signing) -> TrustedKey | None:
    """The trusted key that signed this manifest, if one did."""
    signature = _binary(front.signature or b"", 64)
    for trusted in _candidates(front, signing):
        with suppress(InvalidSignature):
            public_key(trusted).verify(signature, front.manifest)
            return trusted
    return None


def _key_id(front: Front) -> object:
    return front.document().get("keyId")


def public_key(trusted: TrustedKey) -> Ed25519PublicKey:
    stored = reveal(trusted.public_key)
    with suppress(ValueError, UnsupportedAlgorithm):
        if b"-----BEGIN" in stored:
            key = serialization.load_pem_public_key(stored)
        elif len(raw := _binary(stored, 32)) == 32:
            key = Ed25519PublicKey.from_public_bytes(raw)
        else:
            key = serialization.load_der_public_key(raw)
        if isinstance(key, Ed25519PublicKey):
            return key
    name = f"the trusted key {trusted.key_id!r}" if trusted.key_id else "a key given"
    raise UsageError(
        "KEY_INVALID", f"{name} is not a public Ed25519 key in PEM, DER, base64 or hex"
    )


def sign(draft: Draft, key_file: Path, key_id: str) -> Draft:
    key = _private_key(key_file)
    if draft.front.name == MANIFEST:
        draft = draft.rewritten(keyId=key_id)
        try:
            draft.front.declared_files()  # the schema judges the id
        except ModelError:
            problem = f"{key_id!r} cannot be a keyId; give --key-id in ASCII letters, digits, . _ -"
            raise UsageError("KEY_INVALID", problem) from None
    return draft._replace(front=draft.front._replace(signature=key.sign(draft.front.manifest)))


def generate_key(private: Path, public: Path) -> str:
    """Write a new pair as PEM, and give the public key in base64."""
    if taken := [path for path in (private, public) if os.path.lexists(path)]:
        raise UsageError("OUTPUT_EXISTS", f"{taken[0]} exists, and a key is never overwritten")
    key = Ed25519PrivateKey.generate()
    secret = key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, serialization.NoEncryption())
    shared = key.public_key().public_bytes(Encoding.PEM, PublicFormat.SubjectPublicKeyInfo)
    private.parent.mkdir(parents=True, exist_ok=True)
    for path, data, mode in ((private, secret, 0o600), (public, shared, 0o644)):
        with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file)
    return base64.b64encode(key.public_key().public_bytes_raw()).decode()


def _candidates(front: Front, signing: Signing) -> list[TrustedKey]:
    if front.name != MANIFEST:  # a bundle.json has no place to name its key
        return list(signing.trusted_keys)
    named = (_key_id(front), ANY_KEY_ID)
    return [key for key in signing.trusted_keys if key.key_id in named]


def _private_key(path: Path) -> Ed25519PrivateKey:
    with suppress(ValueError, TypeError, UnsupportedAlgorithm):
        key = serialization.load_pem_private_key(path.read_bytes(), password=None)
        if isinstance(key, Ed25519PrivateKey):
            return key
    raise UsageError("KEY_INVALID", f"{path} is not an unencrypted Ed25519 private key in PEM")


def _binary(stored: bytes, size: int) -> bytes:
    """Bytes of a known size that are stored raw, in hex or in base64."""
    if len(stored) != size:
        with suppress(ValueError):
            text = "".join(stored.decode("utf-8-sig").split())
            is_hex = len(text) == 2 * size
            return bytes.fromhex(text) if is_hex else base64.b64decode(text, validate=True)
    return stored
