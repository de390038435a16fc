import functools

import pytest

from tests.support.recipes import answers, recipe_bundle


@pytest.fixture(scope="session")
def seen(data):
    """What a recipe's model says of each photograph, by the photograph's stem."""

    @functools.cache
    def seen(recipe):
        photos = sorted([*data.glob("photos/*.png"), *data.glob("photos/*.jpg")])
        found = answers(recipe_bundle(recipe, data), [photo.read_bytes() for photo in photos])
        return dict(zip((photo.stem for photo in photos), found, strict=True))

    return seen


@pytest.fixture(autouse=True)
def private_cache(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.getbasetemp() / "model-cache"))
