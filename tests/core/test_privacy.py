import json

import pytest

from tuner.core.privacy import Aliases, anonymous, excerpt

HOME = "/srv/people/jo \u00e9"


@pytest.fixture(autouse=True)
def home(monkeypatch):
    monkeypatch.setenv("HOME", f"{HOME}/")


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        (f"-I{HOME}/include", "-I~/include"),
        (f"see {HOME}.", "see ~."),
        (f"\x1b[01m{HOME}/k.cu", "\x1b[01m~/k.cu"),
        (json.dumps(f"\n{HOME}/a"), '"\\n~/a"'),
        ("file:///srv/people/jo%20%C3%A9/a", "file://~/a"),
        (f"{HOME}s/a", f"{HOME}s/a"),
    ],
)
def test_the_home_is_hidden_however_it_is_spelt(text, shown):
    assert anonymous(text) == shown


@pytest.mark.parametrize("from_end", [False, True])
def test_no_cut_leaves_part_of_the_home(from_end):
    for length in range(1000, 1040):
        part = excerpt(f"{HOME}/a " * 1000, length, from_end)
        assert set(part) == set("~/a ") and len(part) <= length


def test_values_keep_apart_and_come_back_under_any_home(monkeypatch):
    values = [f"{HOME}/a", "~/a", f"{HOME}/b", "plain", 1, True]
    aliases = Aliases({"net": values})
    hidden = [aliases.hidden({"net": value}) for value in values]
    assert [config["net"] for config in hidden] == ["~/a #2", "~/a", "~/b", "plain", 1, True]
    assert [aliases.restored(config)["net"] for config in hidden] == values
    monkeypatch.setenv("HOME", "/srv/people/other")
    assert Aliases({"net": values}).restored(hidden[2])["net"] == f"{HOME}/b"
