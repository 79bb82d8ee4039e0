"""What importing warpwave costs, what it can do without, and which of its packages may import which."""

import ast
import os
import subprocess
import sys
from importlib.util import resolve_name
from pathlib import Path

from tests.llm.tiny import save_model, sentences

SOURCE = Path(__file__).parent.parent / "src"
# A package may import only those in later groups.
LAYERS = [{"cli"}, {"bench"}, {"llm"}, {"compat"}, {"attn", "quant"}, {"layers"}, {"runtime"}]


def run_python(code, *arguments, without=(), cwd=None):
    """Run `code` on the CPU in a new interpreter, as if the modules `without` were not installed."""
    hide = f"import sys; sys.modules.update(dict.fromkeys({list(without)}))\n"
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("TRITON_", "WARPWAVE_"))}
    environment |= {"PYTHONPATH": str(SOURCE), "CUDA_VISIBLE_DEVICES": "", "HIP_VISIBLE_DEVICES": "-1"}
    command = [sys.executable, "-c", hide + code, *arguments]
    return subprocess.run(command, capture_output=True, text=True, env=environment, cwd=cwd)


def imports():
    """Each (module, name it imports from warpwave), as lists of the parts after "warpwave"."""
    for path in SOURCE.glob("warpwave/**/*.py"):
        parts = path.relative_to(SOURCE).with_suffix("").parts
        for node in ast.walk(ast.parse(path.read_bytes())):
            names = []
            if isinstance(node, ast.Import):
                names = [alias.name for alias in node.names]
            elif isinstance(node, ast.ImportFrom):
                base = resolve_name("." * node.level + (node.module or ""), ".".join(parts[:-1]))
                names = [f"{base}.{alias.name}" for alias in node.names]
            yield from ((parts[1:], name.split(".")[1:]) for name in names if name.startswith("warpwave."))


def test_importing_warpwave_and_listing_its_commands_loads_neither_torch_nor_triton():
    result = run_python("import warpwave.cli.main as cli; cli.main([]); print({'torch', 'triton'} & set(sys.modules))")
    assert result.stdout == "set()\n", result.stderr


def test_the_cpu_path_needs_no_triton(tmp_path):
    (tmp_path / "data.txt").write_text("\n".join(sentences()), encoding="utf-8")
    code = """
import torch, warpwave as ww
from warpwave.cli.main import main

q, k, v = (torch.randn(1, 2, 9, 16, requires_grad=True) for _ in range(3))
ours = ww.attention(q, k, v, layout="bhsd", causal=True)
theirs = torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)
torch.testing.assert_close(*((out, torch.autograd.grad(out.square().sum(), (q, k, v))) for out in (ours, theirs)))
sys.exit(main(["finetune", sys.argv[1], "data.txt", "--steps", "2"]))
"""
    result = run_python(code, str(save_model(tmp_path / "model")), without=["triton"], cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    assert "backend        reference" in result.stdout


def test_without_the_model_stack_finetune_says_what_to_install(tmp_path):
    code = "from warpwave.cli.main import main; sys.exit(main(['finetune']))"
    result = run_python(code, without=["transformers", "peft", "tqdm", "huggingface_hub"], cwd=tmp_path)
    (line,) = result.stderr.splitlines()
    assert result.returncode == 1
    assert "pip install '.[models]'" in line


def test_imports_point_down_the_layers():
    depth = {package: index for index, group in enumerate(LAYERS) for package in group}
    assert {path.parent.name for path in SOURCE.glob("warpwave/*/*.py")} <= depth.keys()
    across = [(by, of) for by, of in imports() if by[0] in depth and of[0] in depth and by[0] != of[0]]
    assert across
    assert [(by, of) for by, of in across if depth[by[0]] >= depth[of[0]]] == []


def test_the_gpu_backends_never_import_each_other():
    assert [(by, of) for by, of in imports() if {*by[1:2], *of[1:2]} == {"hopper", "portable"}] == []
