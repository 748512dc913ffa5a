import pytest

from tuner.core.errors import UsageError
from tuner.core.text import read_text


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
def test_encodings_and_line_endings(tmp_path, encoding, ending):
    (tmp_path / "file").write_bytes(f"échecs{ending}€{ending}".encode(encoding))
    assert read_text(tmp_path / "file") == "échecs\n€\n"


def test_what_is_no_text_file_is_named(tmp_path):
    (tmp_path / "book.xlsx").write_bytes(b"PK\x03\x04\x14\x00")
    with pytest.raises(UsageError, match=r"book\.xlsx is not a text file"):
        read_text(tmp_path / "book.xlsx")
    with pytest.raises(UsageError, match="Is a directory"):
        read_text(tmp_path)
