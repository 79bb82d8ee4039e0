"""From what torch reports of a card to a `Target`."""

from types import SimpleNamespace

import pytest
import torch

from warpwave.runtime import queues
from warpwave.runtime.launch import Launch
from warpwave.runtime.target import Target, target_of


def reported(monkeypatch, arch, name="card", l2=1 << 23):
    gpu = SimpleNamespace(gcnArchName=arch, name=name, major=9, minor=0, multi_processor_count=48, L2_cache_size=l2)
    monkeypatch.setattr(torch.version, "hip", "7.2")
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: gpu)
    return target_of.__wrapped__(torch.device("cuda", 0))


@pytest.mark.parametrize(
    ("given", "arch", "wave", "kib"),
    [
        ("gfx90a:sramecc+:xnack-", "gfx90a", 64, 64),
        ("gfx950:sramecc+:xnack-", "gfx950", 64, 160),
        ("gfx1100", "gfx1100", 32, 64),
    ],
)
def test_an_amd_card_is_known_by_its_name_without_features_and_never_as_sm90(monkeypatch, given, arch, wave, kib):
    target = reported(monkeypatch, given)
    assert (target.vendor, target.arch, target.wave_size, target.shared_bytes) == ("amd", arch, wave, kib << 10)
    assert (target.units, target.l2_bytes, target.takes_ptx) == (48, 1 << 23, False)


def test_what_hip_leaves_blank_is_filled_in(monkeypatch):
    target = reported(monkeypatch, "gfx1151", name="", l2=0)
    assert (target.name, target.l2_bytes) == ("gfx1151", 1 << 22)


@pytest.mark.parametrize("arch", ["1030", "1036", "1101", "1103", "1150", "1153", "1200", "1201", "90a", "942", "950"])
def test_the_siblings_of_each_target_are_served(arch):
    assert Target("amd", f"gfx{arch}", "", triton=(3, 8)).without_triton() is None


@pytest.mark.parametrize(
    ("arches", "kib", "columns"),
    [("80 87", 163, 0), ("86 88 89 120 121 130", 99, 0), ("90", 227, 0), ("100 101 103 110", 227, 512)],
)
def test_an_nvidia_card_has_the_memories_of_its_family(arches, kib, columns):
    for target in (Target("nvidia", f"sm{number}", "") for number in arches.split()):
        assert (target.shared_bytes, target.tensor_columns) == (kib << 10, columns), target.arch


@pytest.mark.parametrize(("arch", "most"), [("gfx942", 2**24 - 1), ("gfx1100", 2**25 - 1), ("sm90", 2**31 - 1)])
def test_a_grid_that_the_driver_would_refuse_is_refused_in_plain_words(arch, most):
    pytest.importorskip("triton")
    queue = queues._Gpu(Target("amd" if arch.startswith("gfx") else "nvidia", arch, arch), 0)
    assert callable(queue.bind(Launch(None, most, (), None, {"num_warps": 4})))
    with pytest.raises(NotImplementedError, match=f"{most + 1} programs .* {arch} takes {most}; split the batch"):
        queue.bind(Launch(None, most + 1, (), None, {"num_warps": 4}))
