"""The tuning cache as a file: where it is, what survives a write, and what a bad one costs."""

import dataclasses
import json
import os
import random
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest

from warpwave.runtime import tuning
from warpwave.runtime.target import Target

CARD = Target("amd", "gfx1100", "Example Radeon", 48, triton=(3, 6))
OTHER = dataclasses.replace(CARD, units=42)


def parse(key, entry, target):
    if type(entry.get("n")) is not int:
        raise ValueError("n is not a number")
    return entry["n"]


SECTION = tuning.Section("example", parse)


@pytest.fixture(autouse=True)
def path(tmp_path, monkeypatch):
    monkeypatch.setenv("WARPWAVE_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(tuning, "triton_key", lambda: "3.6.0")
    yield tuning.location()
    tuning.forget()


def loaded(*targets):
    """The entries of the first target, and the warnings of loading all twice."""
    tuning.forget()
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        found = [SECTION.load(target) for target in targets * 2]
    return found[0], [str(warning.message) for warning in warned]


@pytest.mark.skipif(os.name == "nt", reason="Windows has another folder")
def test_where_it_is(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("WARPWAVE_CACHE", "~/mine")
    assert tuning.location() == tmp_path / "mine/tuning.json"
    monkeypatch.delenv("WARPWAVE_CACHE")
    monkeypatch.setenv("XDG_CACHE_HOME", "")
    assert tuning.location() == tmp_path / ".cache/warpwave/tuning.json"
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "xdg"))
    assert tuning.location() == tmp_path / "xdg/warpwave/tuning.json"


def test_it_can_be_turned_off(monkeypatch):
    SECTION.store(CARD, {"a": {"n": 1}})
    monkeypatch.setenv("WARPWAVE_CACHE", "off")
    assert loaded(CARD) == ({}, [])
    with pytest.raises(ValueError, match="WARPWAVE_CACHE"):
        SECTION.store(CARD, {"a": {"n": 1}})


def test_no_file_and_another_gpus_entries_are_no_cause_for_warning(path):
    assert loaded(CARD) == ({}, [])
    assert not path.parent.exists()
    SECTION.store(OTHER, {"a": {"n": 1}})
    assert loaded(CARD) == ({}, [])


def test_a_write_changes_only_its_own_entries(monkeypatch):
    rng, model = random.Random(0), {}
    sections = {name: tuning.Section(name, parse) for name in ("example", "later")}
    for n in range(60):
        name, target, release = rng.choice([*sections]), rng.choice([CARD, OTHER]), rng.choice(["3.6.0", "3.7.1"])
        key, entry = rng.choice("abc"), rng.choice([{"n": n}, {"n": n}, None])
        monkeypatch.setattr(tuning, "triton_key", lambda release=release: release)
        assert sections[name].store(target, {key: entry}) is None
        model.setdefault((name, target, release), {})[key] = entry
    for (name, target, release), entries in model.items():
        monkeypatch.setattr(tuning, "triton_key", lambda release=release: release)
        assert sections[name].read(target) == ({key: x["n"] for key, x in entries.items() if x}, None)


def test_writers_at_once_lose_nothing():
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda n: SECTION.store(CARD, {str(n): {"n": n}}), range(24)))
    assert loaded(CARD) == ({str(n): n for n in range(24)}, [])


def test_a_write_that_fails_leaves_the_file(path, monkeypatch):
    def full(descriptor):
        raise OSError(28, "No space left on device")

    SECTION.store(CARD, {"a": {"n": 1}})
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match="No space"):
        SECTION.store(CARD, {"a": {"n": 2}})
    assert loaded(CARD) == ({"a": 1}, [])


def test_another_triton_warns_once_until_it_is_tuned_for(monkeypatch):
    SECTION.store(CARD, {"a": {"n": 1}})
    monkeypatch.setattr(tuning, "triton_key", lambda: "3.7.1")
    entries, (warning,) = loaded(CARD)
    assert entries == {}
    assert "under Triton 3.6.0, not 3.7.1" in warning
    SECTION.store(CARD, {"a": None})  # The shipped tiles won.
    assert loaded(CARD) == ({}, [])


@pytest.mark.parametrize(
    ("damage", "complaint"),
    [
        (lambda data: data[:-20], "corrupt"),
        (lambda data: b"", "corrupt"),
        (lambda data: b"\xff\x00\x81" * 9, "corrupt"),
        (lambda data: b"[" * 200_000, "corrupt"),
        (lambda data: b"[]", "corrupt"),
        (lambda data: b'{"format_version": 1, "gpus": {"a": {"b": []}}}', "corrupt"),
        (lambda data: data.replace(b'version": 1', b'version": true'), "corrupt"),
        (lambda data: data.replace(b'version": 1', b'version": 2'), "format version 2"),
        (lambda data: data.replace(b'"n": 7', b'"n": "7"'), "n is not a number"),
    ],
)
def test_a_bad_file_warns_once_and_is_kept_when_it_is_replaced(path, damage, complaint):
    SECTION.store(CARD, {"a": {"n": 7}})
    path.write_bytes(bad := damage(path.read_bytes()))
    entries, (warning,) = loaded(CARD, OTHER)
    assert entries == {}
    assert complaint in warning
    assert str(path) in warning
    assert SECTION.store(CARD, {"b": {"n": 1}}).read_bytes() == bad
    assert loaded(CARD) == ({"b": 1}, [])


def test_a_bad_entry_costs_other_gpus_nothing(path):
    SECTION.store(CARD, {"a": {"n": 7}})
    SECTION.store(OTHER, {"a": {"n": 8}})
    path.write_text(path.read_text().replace('"n": 7', '"n": null'))
    SECTION.store(CARD, {"b": {"n": 1}})
    assert loaded(OTHER) == ({"a": 8}, [])


def test_an_unreadable_file_warns(path):
    path.mkdir(parents=True)
    assert "cannot be read" in loaded(CARD)[1][0]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_it_loads_as_windows_saves_it(path, encoding):
    SECTION.store(CARD, {"a": {"n": 1}})
    path.write_text(path.read_text(), encoding=encoding, newline="\r\n")
    assert loaded(CARD) == ({"a": 1}, [])


def test_a_link_stays_a_link(path, tmp_path):
    path.parent.mkdir()
    path.symlink_to(tmp_path / "shared.json")
    SECTION.store(CARD, {"a": {"n": 1}})
    assert json.loads((tmp_path / "shared.json").read_text())["format_version"] == 1
