import pytest

from clearline.sources.stream_address import without_secrets


@pytest.mark.parametrize("scheme", ["rtsp://", "rtsp:/", ""])
def test_a_password_is_hidden_even_in_a_mistyped_address(scheme):
    assert without_secrets(f"{scheme}admin:hunter2@camera/main") == f"{scheme}***@camera/main"


def test_an_ordinary_path_is_left_as_it_is():
    assert without_secrets("/shots/12:30/logo@2x.png") == "/shots/12:30/logo@2x.png"
