"""The known bad combinations, on machines that are made up."""

import dataclasses

import pytest

from warpwave.bench import survey
from warpwave.bench.problems import known_problems
from warpwave.bench.survey import Gpu, Setup
from warpwave.runtime.target import Target


def gpu(arch, triton=(3, 6), integrated=False, interpreted=False):
    vendor = "amd" if arch.startswith("gfx") else "nvidia"
    return Gpu(Target(vendor, arch, "a card", triton=triton, interpreted=interpreted), 1 << 34, 32, integrated)


def machine(arch, triton=(3, 6), override=None, **changes):
    amd = arch.startswith("gfx")
    environment = {} if override is None else {"HSA_OVERRIDE_GFX_VERSION": override}
    setup = Setup("rocm" if amd else "cuda", (gpu(arch, triton),), environment=environment, tritons=("triton 3",))
    return dataclasses.replace(setup, **{"amd_hardware": (arch,) * amd, "nvidia_hardware": not amd} | changes)


@pytest.mark.parametrize(
    "setup",
    [
        Setup("cpu"),
        Setup("cuda", can_build=False),
        *(machine(arch) for arch in ("sm80", "sm90", "gfx1030", "gfx1151", "gfx1201", "gfx90a", "gfx950")),
        machine("gfx1100", (3, 9), built_for=("gfx90a:xnack-", "gfx1100")),
        machine("gfx1030", override="10.3.0", amd_hardware=("gfx1031",)),
        machine("gfx1100", override="11.0.0", amd_hardware=("gfx1103",)),
        machine("gfx90a", override="9.0.10"),
        machine("gfx1151", gpus=(gpu("gfx1151", integrated=True),)),
        machine("sm86", amd_hardware=("gfx1036",)),
    ],
)
def test_a_sound_machine_has_none(setup):
    assert known_problems(setup) == []


@pytest.mark.parametrize(
    ("setup", "words"),
    [
        (machine("gfx906"), ["gfx906", "reference"]),
        (machine("gfx906", gpus=(gpu("gfx906"),) * 2), ["gfx906"]),
        (machine("gfx1031", (3, 9)), ["gfx1031", "older than 3.9"]),
        (machine("sm70", None), ["sm70", "No other Triton"]),
        (machine("sm75"), ["sm75", "reference"]),
        (machine("sm86", (3, 5)), ["3.5", "3.6 or later"]),
        (machine("sm86", None), ["not installed"]),
        (machine("sm90", (4, 0)), ["hopper", "3.9 or older"]),
        (machine("sm86", gpus=(gpu("sm86", interpreted=True),)), ["TRITON_INTERPRET"]),
        (machine("sm86", can_build=False), ["Python.h"]),
        (machine("sm86", gpus=()), ["driver"]),
        (machine("sm86", gpus=(), build="cpu"), ["CUDA build"]),
        (machine("gfx1100", gpus=(), build="cuda"), ["gfx1100", "CUDA build", "ROCm build"]),
        (machine("gfx1100", gpus=(), build="cpu"), ["CPU build", "ROCm build"]),
        (machine("gfx1100", gpus=()), ["rocminfo"]),
        (machine("gfx1100", gpus=(), amd_permitted=False), ["/dev/kfd", "render"]),
        (machine("gfx1100", tritons=("triton 3.6.0", "triton-rocm 3.6.0")), ["triton 3.6.0 and triton-rocm"]),
        (machine("gfx1030", override="10.3.0", amd_hardware=("gfx90a",)), ["gfx90a off as gfx1030"]),
        (machine("gfx1030", override="10.3.0", amd_hardware=("gfx1010",)), ["gfx1010 off as gfx1030"]),
        (machine("gfx1100", override="11.0.0", amd_hardware=("gfx1201",)), ["gfx1201 off as gfx1100"]),
        (machine("gfx1100", override="gfx1100"), ["not a version"]),
        (machine("gfx1031", built_for=("gfx90a", "gfx1030")), ["HSA_OVERRIDE_GFX_VERSION=10.3.0"]),
        (machine("gfx1100", gpus=(gpu("gfx1036", integrated=True), gpu("gfx1100"))), ["HIP_VISIBLE_DEVICES=1"]),
    ],
)
def test_a_bad_combination_is_named_once(setup, words):
    (problem,) = known_problems(setup)
    assert [word for word in words if word not in problem] == []


def test_the_cards_are_read_from_the_kernel(tmp_path, monkeypatch):
    for node, version in enumerate([0, 90010, 110501]):
        path = tmp_path / f"sys/class/kfd/kfd/topology/nodes/{node}/properties"
        path.parent.mkdir(parents=True)
        path.write_text(f"simd_count 4\ngfx_target_version {version}\nvendor_id 4098\n")
    monkeypatch.setattr(survey, "ROOT", tmp_path)
    assert survey.survey().amd_hardware == ("gfx90a", "gfx1151")


@pytest.mark.parametrize(("folder", "count"), [("first", 2), ("second", 1)])
def test_tritons_clash_only_in_one_folder(tmp_path, monkeypatch, folder, count):
    for place, name in ((folder, "triton"), ("first", "triton_rocm")):
        info = tmp_path / place / f"{name}-3.6.0.dist-info"
        info.mkdir(parents=True)
        (info / "METADATA").write_text(f"Name: {name}\nVersion: 3.6.0\n")
        (info / "RECORD").write_text("triton/__init__.py,,\n")
        (info.parent / "triton").mkdir(exist_ok=True)
        (info.parent / "triton/__init__.py").touch()
        monkeypatch.syspath_prepend(info.parent)
    assert len(survey.survey().tritons) == count
