import base64
import json

import pytest
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from cryptography.hazmat.primitives.serialization import Encoding, PublicFormat

from clearline.bundles.pack import pack, read_draft
from clearline.bundles.signing import generate_key, sign
from clearline.site.config import Secret, Signing, TrustedKey
from tests.support.archives import (
    digest_of,
    edit_manifest,
    entry,
    files_in,
    member,
    refused,
    write_tar,
)
from tests.support.cli import clearline

KEY = Ed25519PrivateKey.from_private_bytes(bytes(range(32)))
RAW = KEY.public_key().public_bytes_raw()
PEM = KEY.public_key().public_bytes(Encoding.PEM, PublicFormat.SubjectPublicKeyInfo)
DER = KEY.public_key().public_bytes(Encoding.DER, PublicFormat.SubjectPublicKeyInfo)
OTHER = Ed25519PrivateKey.from_private_bytes(bytes(32)).public_key().public_bytes_raw().hex()
BOM = "\ufeff".encode()


def trusting(key, key_id="plant", required=True):
    return Signing(required, (TrustedKey(key_id, key),))


@pytest.fixture
def signed(draft):
    edit_manifest(draft, keyId="plant")
    (draft / "manifest.sig").write_bytes(KEY.sign((draft / "manifest.json").read_bytes()))
    return draft


@pytest.mark.parametrize(
    "stored",
    [
        *(RAW, PEM, DER, base64.b64encode(RAW), base64.b64encode(DER), RAW.hex().encode()),
        *(BOM + PEM.replace(b"\n", b"\r\n"), BOM + base64.b64encode(RAW) + b"\r\n"),
    ],
)
def test_a_public_key_may_be_stored_in_any_usual_form(cache, signed, tmp_path, stored):
    (tmp_path / "key").write_bytes(stored)
    assert cache.stage(entry(signed), trusting(Secret(file=tmp_path / "key"))).facts.id == "colours"


@pytest.mark.parametrize("encode", [base64.encodebytes, lambda raw: raw.hex().encode() + b"\r\n"])
def test_a_signature_may_be_text(cache, signed, encode):
    (signed / "manifest.sig").write_bytes(encode((signed / "manifest.sig").read_bytes()))
    assert cache.stage(entry(signed), trusting(RAW.hex())).facts.id == "colours"


@pytest.mark.parametrize("cached", [False, True])
@pytest.mark.parametrize(
    ("signing", "code"),
    [
        (trusting(RAW.hex(), "another"), "UNTRUSTED_KEY"),
        (trusting(OTHER), "BAD_SIGNATURE"),
        (trusting(OTHER, required=False), "BAD_SIGNATURE"),
        (trusting("not a key"), "KEY_INVALID"),
    ],
)
def test_the_current_keys_decide_even_for_a_cached_bundle(cache, signed, cached, signing, code):
    if cached:
        cache.stage(entry(signed), trusting(RAW.hex()))
    with refused(code):
        cache.stage(entry(signed), signing)


def test_an_unknown_key_only_warns_while_signing_is_optional(cache, signed, caplog):
    cache.stage(entry(signed))
    assert "'plant'" in caplog.text


def test_the_signature_is_judged_before_anything_is_extracted(cache, draft, tmp_path):
    path = write_tar(tmp_path / "a.tar", files_in(draft), member("../outside"))
    with refused("SIGNATURE_MISSING"):
        cache.stage(entry(path), trusting(RAW.hex()))


def test_a_signed_manifest_is_never_rewritten(cache, signed, tmp_path):
    pack(signed, tmp_path / "a.tar")
    assert files_in(tmp_path / "a.tar") == files_in(signed)
    (signed / "model.onnx").write_bytes(b"tampered")
    with refused("FILE_DIGEST_MISMATCH"):
        pack(signed, tmp_path / "b.tar")
    edit_manifest(signed, files=None)
    with refused("BAD_SIGNATURE"):
        cache.stage(entry(signed), trusting(RAW.hex()))


def test_a_bundle_json_must_be_signed_like_any_other(cache, data, tmp_path):
    pack(data / "espdl", tmp_path / "plain.tar")
    cache.stage(entry(data / "espdl"))
    with refused("SIGNATURE_MISSING"):
        cache.stage(entry(data / "espdl"), trusting(RAW.hex()))
    files = files_in(tmp_path / "plain.tar")
    path = write_tar(tmp_path / "a.tar", files | {"manifest.sig": KEY.sign(files["bundle.json"])})
    assert cache.stage(entry(path), trusting(RAW.hex())).facts.id == "street-people"
    with refused("UNTRUSTED_KEY"):
        cache.stage(entry(path), trusting(OTHER))


def test_a_user_makes_a_key_then_signs_verifies_and_shows(packed, tmp_path):
    def bundle(*arguments, expect=0):
        return clearline("bundle", *arguments, expect=expect, cwd=tmp_path)

    made = json.loads(bundle("keygen", "keys/plant", "--json").stdout)
    private = tmp_path / "keys/plant.key"
    secret = private.read_bytes()
    assert private.stat().st_mode & 0o777 == 0o600
    assert "never overwritten" in bundle("keygen", "keys/plant", expect=2).stderr
    assert private.read_bytes() == secret

    digest = bundle("sign", packed, "--key", private, "-o", "signed.tar").stdout.strip()
    assert digest == digest_of((tmp_path / "signed.tar").read_bytes())
    assert (
        "SIGNATURE_MISSING" in bundle("verify", packed, "--key", "keys/plant.pub", expect=1).stderr
    )
    assert "trusted" in bundle("verify", "signed.tar", "--key", "keys/plant.pub").stdout

    keys = [{"keyId": made["keyId"], "publicKey": made["publicKey"]}]
    (tmp_path / "s.json").write_text(json.dumps({"signing": {"trustedKeys": keys}}))
    verified = json.loads(bundle("verify", "signed.tar", "--site", "s.json", "--json").stdout)
    assert (verified["digest"], verified["signature"]) == (digest, "trusted")
    shown = bundle("show", "signed.tar").stdout
    assert all(word in shown for word in (digest, "unchecked", "plant", "model.onnx"))


def test_a_key_whose_name_cannot_be_a_key_id_asks_for_one(draft, tmp_path):
    generate_key(tmp_path / "clé 1.key", tmp_path / "clé 1.pub")
    with refused("KEY_INVALID", "--key-id"):
        sign(read_draft(draft / "manifest.json"), tmp_path / "clé 1.key", "clé 1")
