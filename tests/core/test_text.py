import pytest
from hypothesis import given
from hypothesis import strategies as st

from tuner.core.errors import UsageError
from tuner.core.text import printable, read_text


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
def test_encodings_and_line_endings(tmp_path, encoding, ending):
    (tmp_path / "file").write_bytes(f"échecs{ending}€{ending}".encode(encoding))
    assert read_text(tmp_path / "file") == "échecs\n€\n"


HARD = {
    "utf-8": [
        *("", "a", "é", "€", "Ã©", "😀😀😀", "a→∑≠☃§¶†‡", "aЖ中אبก", "\x1b[31m\x07\x85é", "+/v8 é"),
        *("# coding: cp1252\né", "ÀÉÎÕÜàéîõü" * 400, "a" * 5000 + "é" + "a" * 5000),
    ],
    # Those of even length are valid UTF-16 too.
    "cp1252": [
        "é",
        "éa",
        "éèàü",
        "€€",
        "a,Größe\n",
        "“”\x1b™",
        "# coding: utf-8\né",
        "a" * 9999 + "é",
    ],
}


@pytest.mark.parametrize(
    ("encoding", "mark", "texts"),
    [
        *((name, "\ufeff", HARD["utf-8"]) for name in ("utf-8", "utf-16-le", "utf-16-be")),
        *((name, "", texts) for name, texts in HARD.items()),
    ],
)
def test_short_and_odd_texts_are_not_changed(tmp_path, encoding, mark, texts):
    for text in texts:
        (tmp_path / "file").write_bytes((mark + text).encode(encoding))
        assert read_text(tmp_path / "file") == text


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_a_large_file_is_decoded_by_its_last_byte_too(tmp_path, encoding):
    text = "0123456789\n" * 1_000_000 + "é"  # charset-normalizer takes another path from 10 MB
    (tmp_path / "file").write_bytes(text.encode(encoding))
    is_same = read_text(tmp_path / "file") == text  # pytest would take long to show a difference
    assert is_same


@given(st.text(st.characters(codec="utf-8", exclude_characters="\0\r\ufeff")))
def test_any_utf_8_is_read_as_such(tmp_path_factory, text):
    path = tmp_path_factory.getbasetemp() / "any.txt"
    path.write_bytes(text.encode())
    assert read_text(path) == text


@pytest.mark.parametrize("raw", [b"a\x81b", "ab".encode("utf-16")[:-1], "ab".encode("utf-32")])
def test_bytes_in_no_documented_encoding_are_refused(tmp_path, raw):
    (tmp_path / "file").write_bytes(raw)
    with pytest.raises(UsageError, match="save it as UTF-8"):
        read_text(tmp_path / "file")


def test_only_control_characters_are_spelt_out():
    assert printable("é [b]中\x1b\n\x7f\x9b\u202e\udc80") == r"é [b]中\x1b\n\x7f\x9b\u202e\udc80"


def test_what_is_no_text_file_is_named(tmp_path):
    (tmp_path / "book.xlsx").write_bytes(b"PK\x03\x04\x14\x00")
    with pytest.raises(UsageError, match=r"book\.xlsx is not a text file"):
        read_text(tmp_path / "book.xlsx")
    with pytest.raises(UsageError, match="Is a directory"):
        read_text(tmp_path)
