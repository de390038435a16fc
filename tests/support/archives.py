"""Archives made by hand, sound or not, and staging them."""

import hashlib
import io
import json
import tarfile
from contextlib import contextmanager

import pytest

from clearline.errors import ClearlineError
from clearline.site.config import ModelEntry


def entry(uri, **keys):
    return ModelEntry(id="mine", uri=str(uri), **keys)


def digest_of(data):
    return f"sha256:{hashlib.sha256(data).hexdigest()}"


def member(name, **fields):
    made = tarfile.TarInfo(name)
    for field, value in fields.items():
        setattr(made, field, value)
    return made


def write_tar(path, files, *extra, mode="w"):
    """`files` maps names to content; `extra` members have a header and nothing more."""
    with tarfile.open(path, mode) as tar:
        for name, data in files.items():
            tar.addfile(member(name, size=len(data)), io.BytesIO(data))
        for each in extra:
            tar.fileobj.write(each.tobuf())
    return path


def files_in(source):
    if source.is_dir():
        found = (path for path in source.rglob("*") if path.is_file())
        return {str(path.relative_to(source)): path.read_bytes() for path in found}
    with tarfile.open(source) as tar:
        return {each.name: tar.extractfile(each).read() for each in tar}


def edit_manifest(directory, **keys):
    """A key given as None is removed."""
    path = directory / "manifest.json"
    merged = json.loads(path.read_bytes()) | keys
    path.write_text(json.dumps({key: value for key, value in merged.items() if value is not None}))


@contextmanager
def refused(code, saying=""):
    with pytest.raises(ClearlineError) as caught:
        yield caught
    assert caught.value.code == code, caught.value
    assert saying in caught.value.message
