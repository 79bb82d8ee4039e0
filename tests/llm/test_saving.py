import os

import pytest

from warpwave.runtime.files import write_atomically, write_together


def test_text_is_written_as_utf8_into_new_folders(tmp_path):
    write_atomically(tmp_path / "new" / "file", "é\n")
    assert [path.read_bytes() for path in (tmp_path / "new").iterdir()] == [b"\xc3\xa9\n"]


def test_ctrl_c_between_two_renames_leaves_no_mix_of_old_and_new(tmp_path, monkeypatch):
    paths = [tmp_path / "weights", tmp_path / "config"]
    write_together(dict.fromkeys(paths, "old"))
    replace = os.replace

    def replace_then_interrupt(draft, path):
        replace(draft, path)
        monkeypatch.setattr(os, "replace", replace)
        raise KeyboardInterrupt

    monkeypatch.setattr(os, "replace", replace_then_interrupt)
    with pytest.raises(KeyboardInterrupt):
        write_together(dict.fromkeys(paths, "new"))
    assert [path.read_text() for path in tmp_path.iterdir()] == ["new", "new"]
