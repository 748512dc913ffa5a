from tuner.host.machine import amd_cards, script_owner, write_error


def test_amd_cards_are_read_from_the_kernel_without_processors_and_small_radeons(tmp_path):
    for node, version in enumerate([0, 110501, 100306, 90010, 100301, 100304, 110003]):
        (tmp_path / str(node)).mkdir()
        text = f"simd_count 80\ngfx_target_version {version}\nvendor_id 4098\n"
        (tmp_path / str(node) / "properties").write_text(text)
    archs = [card.arch for card in amd_cards(tmp_path)]
    assert archs == ["gfx1151", "gfx90a", "gfx1031", "gfx1034", "gfx1103"]


def test_a_command_is_traced_to_its_package(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    assert script_owner("tune") is None
    (tmp_path / "tune").touch(0o755)
    for text, owner in [
        ("#!/bin/python\nimport sys\nfrom ray.tune.cli.scripts import cli\n", "ray"),
        ("#!/bin/python\nimport sys\nfrom tuner.cli.main import main\n", "tuner"),
        ('#!/bin/bash\nexec pyenv exec tune "$@"\n', None),
    ]:
        (tmp_path / "tune").write_text(text)
        assert script_owner("tune") == owner


def test_a_folder_is_tried_without_leaving_a_trace(tmp_path):
    assert write_error(tmp_path / "new" / "cache") is None
    assert not list(tmp_path.iterdir())
    (tmp_path / "file").touch()
    assert write_error(tmp_path / "file" / "cache") == "Not a directory"
