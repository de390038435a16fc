import pytest

from clearline.authoring.labels import read_labels
from clearline.errors import ClearlineError, UsageError

NAMES = ("no", "café crème", "cap, 10 mm")


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("labels.txt", "no\ncafé crème\ncap, 10 mm"),
        ("labels.txt", "\ufeffno \r\n cafe\u0301\u00a0crème\r\ncap, 10 mm\t\r\n\r\n"),
        ("obj.names", "no\rcafé crème\rcap, 10 mm\r"),
        ("labels.txt", "0 no\n1: café crème\n2\tcap, 10 mm\n"),
        ("labels.csv", 'no\r\ncafé crème\r\n"cap, 10 mm"\r\n'),
        ("labels.csv", '0,no\r\n1,café crème\r\n2,"cap, 10 mm"\r\n'),
        ("labels.csv", 'no,\ncafé crème,\n"cap, 10 mm",\n,\n,\n'),
        ("labels.csv", '0;no\r\n1;café crème\r\n"2;cap, 10 mm"\r\n'),
        ("data.yaml", "path: .\nnames:\n  1: café crème\n  0: no\n  2: cap, 10 mm\n"),
        ("DATA.YML", "nc: 3\nnames: [no, café crème, 'cap, 10 mm']\n"),
        ("labels.json", '\ufeff["no", "caf\\u00e9 crème", "cap, 10 mm"]'),
        ("config.json", '{"id2label": {"0": "no", "2": "cap, 10 mm", "1": "café crème"}}'),
    ],
)
def test_labels_are_read_as_people_save_them(tmp_path, name, text):
    (tmp_path / name).write_bytes(text.encode())
    assert read_labels(tmp_path / name) == NAMES


def test_numbers_that_are_not_indexes_are_part_of_the_names(tmp_path):
    (tmp_path / "coins.txt").write_text("1 euro\n2 euro\n")
    assert read_labels(tmp_path / "coins.txt") == ("1 euro", "2 euro")


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("labels.txt", b"", "0 names"),
        ("labels.txt", b"a\n\nb\n", "class 1 has no name"),
        ("labels.txt", "é\n".encode("utf-16"), "not UTF-8"),
        ("labels.txt", b"a\x00\nb\x00", "invisible"),
        ("labels.json", b'{"0": "a", "2": "b"}', "class 1 has no name"),
        ("labels.json", b'{"a": 0}', "names by index"),
        ("labels.csv", b"id,name\n0,a", "row 1"),
        ("labels.json", b"[]", "0 names"),
        ("labels.json", b"[" * 100_000, "labels.json"),
        ("labels.yaml", b"names: [a", "labels.yaml"),
        ("labels.yaml", b'names: ["\\U99999999"]', "labels.yaml"),
        ("labels.yaml", b"names: {0: a, 1: b, 1: c}", "'1' is given twice"),
        ("labels.json", b'{"0": "a", "1": "b", "1": "c"}', "'1' is given twice"),
        ("labels.csv", b"Name\na\nb", "may be a heading"),
        ("labels.csv", b"id;name\n0;a", "may be a heading"),
        ("labels.csv", b"id\tname\n0\ta", "may be a heading"),
        ("labels.txt", b"a\n" * 1001, "1,001 names"),
    ],
    ids=range(17),
)
def test_an_unclear_label_file_is_refused_with_the_cause(tmp_path, name, content, cause):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(UsageError, match=f"LABELS_INVALID.*{cause}"):
        read_labels(tmp_path / name)


def test_an_endless_label_file_is_refused():
    with pytest.raises(ClearlineError, match=r"LABELS_INVALID.*larger than 1 MiB"):
        read_labels("/dev/zero")


def test_the_two_coco_sets_name_the_same_classes():
    spread = read_labels("coco90")
    assert tuple(name for name in spread if not name.startswith("unused")) == read_labels("coco")
    assert (len(spread), len(read_labels("coco")), len(read_labels("voc"))) == (90, 80, 21)
