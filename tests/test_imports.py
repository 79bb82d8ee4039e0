"""What importing warpwave costs, what it can do without, and which of its packages may import which."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

import warpwave as ww
from tests import import_rules
from tests.llm.generation import checkpoints
from tests.llm.tiny import save_model, sentences

SOURCE = Path(__file__).parent.parent / "src"


def run_python(code, *arguments, without=(), cwd=None):
    """Run `code` on the CPU in a new interpreter, as if the modules `without` were not installed."""
    hide = f"import sys; sys.modules.update(dict.fromkeys({list(without)}))\n"
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("TRITON_", "WARPWAVE_"))}
    environment |= {"PYTHONPATH": str(SOURCE), "CUDA_VISIBLE_DEVICES": "", "HIP_VISIBLE_DEVICES": "-1"}
    command = [sys.executable, "-c", hide + code, *arguments]
    return subprocess.run(command, capture_output=True, text=True, env=environment, cwd=cwd)


def test_importing_warpwave_and_listing_its_commands_loads_neither_torch_nor_triton():
    result = run_python("import warpwave.cli.main as cli; cli.main([]); print({'torch', 'triton'} & set(sys.modules))")
    assert result.stdout == "set()\n", result.stderr


def test_the_cpu_path_needs_no_triton(tmp_path):
    """Attention, 4-bit generation and fine-tuning, in one process since it is slow to start."""
    packed = checkpoints.save(tmp_path / "packed", "llama", "gptq")
    (tmp_path / "data.txt").write_text("\n".join(sentences()), encoding="utf-8")
    code = """
import torch, warpwave as ww
from warpwave.cli.main import main

q, k, v = (torch.randn(1, 2, 9, 16, requires_grad=True) for _ in range(3))
ours = ww.attention(q, k, v, layout="bhsd", causal=True)
theirs = torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)
torch.testing.assert_close(*((out, torch.autograd.grad(out.square().sum(), (q, k, v))) for out in (ours, theirs)))
print(ww.load("packed").generate([5, 6, 7], max_new_tokens=4, temperature=0, stop_tokens=[]))
sys.exit(main(["finetune", sys.argv[1], "data.txt", "--steps", "2"]))
"""
    result = run_python(code, str(save_model(tmp_path / "model")), without=["triton"], cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    assert result.stdout.startswith(f"{checkpoints.greedy(packed.twin, [5, 6, 7], 4)}\n")
    assert "backend        reference" in result.stdout


def test_without_the_model_stack_finetune_says_what_to_install(tmp_path):
    code = "from warpwave.cli.main import main; sys.exit(main(['finetune']))"
    result = run_python(code, without=["transformers", "peft", "tqdm", "huggingface_hub"], cwd=tmp_path)
    (line,) = result.stderr.splitlines()
    assert result.returncode == 1
    assert "pip install '.[models]'" in line


@pytest.fixture(scope="module")
def package():
    paths = {path.relative_to(SOURCE / "warpwave").as_posix(): path for path in SOURCE.glob("warpwave/**/*.py")}
    return import_rules.read({name: path.read_text(encoding="utf-8") for name, path in paths.items()})


@pytest.mark.parametrize("rule", import_rules.RULES)
def test_the_package_keeps_the_rule(package, rule):
    assert list(rule(package)) == []


KERNEL = "@triton.jit\ndef kernel(): ...\n"
BROKEN = {
    import_rules.imports_point_down: [
        {"runtime/a.py": "import warpwave.layers.rows"},
        {"layers/a.py": "from .. import attn"},
        {"attn/a.py": "def f():\n    from warpwave.quant import linear"},
        {"quant/a.py": "if TYPE_CHECKING:\n    from warpwave.attn.plan import Plan"},
        {"llm/a.py": "importlib.import_module('warpwave.bench.cases')"},
        {"llm/a.py": "__import__('warpwave.cli')"},
        {"attn/a.py": "import_module(f'warpwave.{name}.linear')"},
        {"attn/a.py": "import_module('..llm', __package__)"},
        {"attn/a.py": "import_module(name)"},
        {"compat/a.py": "import warpwave as ww\nww.load(name)"},
        {"quant/a.py": "from warpwave import attention"},
        {"layers/a.py": "import warpwave\nwarpwave.masks.causal()"},
        {"parallel.py": "from warpwave.compat import sdpa"},
        {"unlisted/a.py": ""},
    ],
    import_rules.backends_stay_apart: [
        {"attn/hopper/a.py": "def f():\n    from ..portable import forward"},
        {"quant/portable/a.py": "import_module(f'warpwave.quant.{backend}.launches')"},
        {"attn/portable/a.py": "from warpwave.attn.b import c", "attn/b.py": "import warpwave.attn.hopper.forward"},
    ],
    import_rules.kernels_and_plans_need_no_torch: [
        {"layers/a.py": KERNEL + "def launch():\n    import torch"},
        {"quant/plan.py": "if TYPE_CHECKING:\n    from torch import Tensor"},
        {"attn/cache/problem.py": "from warpwave.layers.b import c", "layers/b.py": "import torch.nn"},
        {"attn/hopper/a.py": "", "attn/__init__.py": "import torch"},
    ],
    import_rules.top_level_names_are_lazy: [
        {"__init__.py": "from warpwave.attn.api import attention"},
        {"compat/__init__.py": "from . import sdpa"},
    ],
}


@pytest.mark.parametrize(("rule", "files"), [(rule, files) for rule in import_rules.RULES for files in BROKEN[rule]])
def test_each_rule_notices_when_it_is_broken(rule, files):
    assert list(rule(import_rules.read(files)))


def test_every_top_level_name_loads():
    assert all(getattr(ww, name).__name__.endswith(name) for name in ww.__all__)
    assert set(ww.__all__) <= set(dir(ww))
    assert not hasattr(ww, "absent")
