"""Make a virtual environment that runs warpwave: `python3 scripts/bootstrap.py .venv models` (or `dev`).

A torch that this Python already has is reused. Otherwise the build that suits the machine is installed; set
TORCH_BUILD to choose one (cpu, cu130, rocm7.2 ...), or to "default" for whatever pip's own index serves.
"""

import argparse
import json
import os
import re
import shutil
import site
import subprocess
import sys
import tempfile
import urllib.request
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
TORCH = "torch==2.13.0"
OLDEST_TORCH = (2, 11)
TRITON = "triton==3.6.0"
TORCH_INDEXES = "https://download.pytorch.org/whl"
ROCM_DEVICE = Path("/dev/kfd")

# Run by the Python in question. It imports neither torch nor Triton, which would take seconds.
_SURVEY = """
import importlib.metadata, importlib.util, json, sys, sysconfig
found = [d for d in importlib.metadata.distributions() if d.name]
print(json.dumps({
    "python": sys.version_info[:2],
    "site": sysconfig.get_path("purelib"),
    "versions": {d.name.lower().replace("_", "-"): d.version for d in reversed(found)},
    "modules": [name for name in ("pip", "torch", "triton") if importlib.util.find_spec(name)],
}))
"""


def survey(python: Path) -> dict:
    return json.loads(subprocess.check_output([python, "-c", _SURVEY]))


def make_environment(folder: Path) -> Path:
    """Create the environment if need be, lend it this Python's torch if it has none, and return its Python."""
    python = folder / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
    if not python.exists():
        subprocess.check_call([sys.executable, "-m", "venv", folder])
    inner, outer = survey(python), survey(Path(sys.executable))
    if "pip" not in inner["modules"]:
        subprocess.check_call([python, "-m", "ensurepip"])
    if "torch" in outer["modules"] and "torch" not in inner["modules"]:
        if inner["python"] != outer["python"]:
            raise SystemExit(f"{folder} was made by another Python, so it cannot reuse your torch; delete it and retry")
        require_recent(outer["versions"].get("torch"))
        # --system-site-packages would skip an active virtualenv. The name sorts last, so our own packages come first.
        outside = site.getsitepackages() + ([site.getusersitepackages()] if site.ENABLE_USER_SITE else [])
        lines = [f"import site; site.addsitedir({path!a})\n" for path in outside]
        Path(inner["site"], "zz_outer_packages.pth").write_text("".join(lines))
    return python


def require_recent(version: str | None) -> None:
    if version is None or tuple(map(int, re.findall(r"\d+", version)[:2])) < OLDEST_TORCH:
        raise SystemExit(
            f"warpwave needs torch {OLDEST_TORCH[0]}.{OLDEST_TORCH[1]} or later, and will not replace yours "
            f"({version or 'unknown version'}); upgrade it, or run make with PYTHON set to a Python that has no torch"
        )


def choose_build() -> str:
    """The name of the torch build for this machine, as PyTorch's indexes spell it."""
    if chosen := os.environ.get("TORCH_BUILD"):
        return chosen
    # NVIDIA first: beside a GeForce, an AMD device is usually just the processor's own graphics.
    if smi := shutil.which("nvidia-smi"):
        status = subprocess.run([smi], capture_output=True, text=True)
        if status.returncode == 0:
            newest = re.search(r"CUDA[\w ]*Version: *(\d+)", status.stdout)
            return "cu126" if newest and int(newest[1]) < 13 else "cu130"
    if ROCM_DEVICE.exists():
        return "rocm7.2"
    return "default" if sys.platform == "darwin" else "cpu"


def torch_arguments(build: str) -> list[str]:
    """What to give `pip install` for that build."""
    if build == "default":
        return [TORCH]
    index = f"{TORCH_INDEXES}/{build}"
    try:
        urllib.request.urlopen(f"{index}/torch/", timeout=10).close()
    except OSError as error:
        print(f"Cannot reach {index} ({error}); taking torch from pip's default index instead.", flush=True)
        if build.startswith("rocm"):
            print("PyPI has no ROCm build, so your AMD GPU will probably go unused: see docs/install.md.", flush=True)
        return [TORCH]
    return [TORCH, "--index-url", index]


def pins(versions: dict[str, str]) -> list[str]:
    """Constraints that keep pip from replacing torch, or Triton under any of its names."""
    return [f"{name}=={version}" for name, version in versions.items() if name == "torch" or "triton" in name]


def install(python: Path, *arguments: str) -> None:
    subprocess.check_call([python, "-m", "pip", "install", "--quiet", "--disable-pip-version-check", *arguments])


def set_up(folder: Path, extra: str) -> None:
    python = make_environment(folder)
    if "torch" not in survey(python)["modules"]:
        build = choose_build()
        print(f"Installing {TORCH}, {build} build. This can take a few minutes.", flush=True)
        install(python, *torch_arguments(build))

    found = survey(python)
    require_recent(found["versions"].get("torch"))
    wanted = ["--editable", f"{ROOT}[{extra}]"]
    # With no GPU, the tests run the kernels in Triton's interpreter. Triton has wheels for Linux only.
    if extra == "dev" and "triton" not in found["modules"] and sys.platform == "linux":
        wanted.append(TRITON)
    print(f"Installing warpwave[{extra}] into {folder}, with torch {found['versions']['torch']}.", flush=True)
    with tempfile.TemporaryDirectory() as scratch:
        constraints = Path(scratch, "constraints.txt")
        constraints.write_text("\n".join(pins(found["versions"])))
        install(python, "--constraint", str(constraints), *wanted)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("extra", choices=["models", "dev"])
    args = parser.parse_args()
    try:
        set_up(args.folder, args.extra)
    except subprocess.CalledProcessError as error:
        raise SystemExit(f"Setting up {args.folder} failed; the reason is above.") from error
