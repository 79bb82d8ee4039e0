"""The examples in the README and in the manual's pages run, and the pages leave out no public name."""

import inspect
import io
import math
import re
import shlex
from pathlib import Path

import pytest
import torch
from peft import LoraConfig, get_peft_model

import warpwave as ww
from tests.llm.generation import checkpoints
from tests.manual import ROOT, blocks_in, read_page, run_examples, section_of
from warpwave import compat
from warpwave.cli import main as cli

PAGES = {path.stem: path for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}
VARIANTS, GENERATING = read_page("variants"), read_page("generating")
RUN_HERE = {"README", "attention", "coming-from", "decoding", "generating", "quantized", "training", "transformers"}
RUN_HERE |= {"variants"}
RUN_ELSEWHERE = {
    "checkpoints": "compat/quantised/test_peft.py",
    "finetune": "llm/test_finetune.py",
    "parallel": "attn/parallel/ranks_job.py",
    "tiles": "test_tiles_page.py",
}


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """A folder with all that the pages leave to the reader. The Hub's models are tiny ones of the same names."""
    folder = tmp_path_factory.mktemp("reader")
    twin = checkpoints.save(folder / "my-4bit-model", "llama", "gptq", max_position_embeddings=2048).twin
    twin.save_pretrained(folder / "HuggingFaceTB/SmolLM2-135M")
    checkpoints.save(folder / "HuggingFaceTB/SmolLM2-135M-Instruct")
    get_peft_model(twin, LoraConfig(init_lora_weights=False)).save_pretrained(folder / "my-adapter")
    for name in ("a.txt", "b.txt", "test.txt"):
        (folder / name).write_text("Some text.")
    (folder / "test.jsonl").write_text('{"text": "Some text."}')
    (folder / "mine.jinja").write_text(checkpoints.TEMPLATE)
    return folder


@pytest.fixture
def among_the_files(files, monkeypatch):
    monkeypatch.chdir(files)


@pytest.fixture
def on_reference(monkeypatch):
    monkeypatch.setenv("WARPWAVE_BACKEND", "reference")


def commands_in(text):
    """The arguments of each `warpwave` in a block of shell, without its redirection."""
    lines = "".join(blocks_in(text, "sh")).replace("\\\n", "")
    return [shlex.split(x, comments=True) for x in re.findall(r"(?:^| -m )warpwave ([^<>|\n]*)", lines, re.MULTILINE)]


def test_every_page_with_examples_has_a_test():
    assert {name for name in PAGES if blocks_in(read_page(name), "python")} == {*RUN_HERE, *RUN_ELSEWHERE}
    for name, test in RUN_ELSEWHERE.items():
        assert re.search(rf'docs/{name}\.md|read_page\("{name}"\)', (ROOT / "tests" / test).read_text(encoding="utf-8"))


@pytest.mark.parametrize("page", ["README", "attention"])
def test_examples_run(page):
    assert_examples_run(read_page(page))


def test_the_examples_of_variants_run(on_reference):
    assert_examples_run(VARIANTS)


def test_the_examples_of_decoding_run(on_reference):
    names = run_examples(read_page("decoding"))
    wanted = ww.attention(names["q"], names["k_cache"][:, :102], names["v_cache"][:, :102])
    assert (names["out"] - wanted).norm() < 0.01 * wanted.norm()


def test_the_examples_of_quantised_layers_run():
    names = run_examples(read_page("quantized"))
    wanted = names["x"].float() @ names["layer"].dequantize().T
    assert (names["out"] - wanted).norm() < 0.01 * wanted.norm()
    assert names["x"].grad.any()


def test_the_examples_of_generating_run(among_the_files, on_reference):
    names = run_examples(GENERATING)
    assert all(names[name] and isinstance(names[name], str) for name in ("text", "piece", "adapted"))
    assert (len(names["texts"]), len(names["replies"])) == (3, 2)
    assert [message["content"] for message in names["chat"].messages[1:]] == ["Name a colour.", names["first"]]
    assert min(names[name].shape[1] for name in ("beams", "typical")) > names["inputs"].input_ids.shape[1]
    assert all(f"`{name}`" in GENERATING for name in list(inspect.signature(ww.load).parameters)[1:])


@pytest.mark.parametrize("command", [x for x in commands_in(GENERATING) if "--gpu-split" not in x], ids=" ".join)
def test_the_commands_of_generating_run(command, among_the_files, on_reference, monkeypatch, capsys):
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(b"Hello\n")))
    assert cli.main(command + ["--max-new-tokens", "2"] * (command[0] != "perplexity")) == 0
    out, err = capsys.readouterr()
    assert out
    assert "error" not in err  # A chat goes on after one.


def test_the_examples_of_transformers_run(among_the_files):
    names = run_examples(read_page("transformers"))
    assert names["seen"].calls == names["model"].config.num_hidden_layers


def test_the_example_of_patching_runs(among_the_files, capsys):
    names = run_examples(page := read_page("training"))
    assert {bool(x.grad.any()) for name, x in names["model"].named_parameters() if "lora_B" in name} == {True}
    assert re.sub(r"\d+", "", f"# {capsys.readouterr().out}\n") in re.sub(r"\d+", "", page)
    assert all(f"`{name}`" in page for name in list(inspect.signature(names["patch"]).parameters)[1:])


@pytest.mark.parametrize("library", ["flash-attention", "PyTorch's SDPA", "FlexAttention"])
def test_the_examples_of_drop_ins_run(library):
    """Those of Transformer Engine, JAX and Paddle run with their own tests."""
    assert run_examples(section_of("coming-from", library))["out"].any()


def test_every_command_in_the_manual_is_understood():
    commands = [command for name in PAGES for command in commands_in(read_page(name))]
    parser = cli._parser(cli.COMMANDS)
    assert {parser.parse_args(command).command for command in commands} == set(cli.COMMANDS)


def test_the_page_on_the_api_has_every_name_command_and_variable():
    def listed(heading):
        cells = re.findall(r"^\| (.*?) \|", section_of("api", heading), re.MULTILINE)
        return {name.split()[-1].split(".")[-1].removesuffix("=1") for name in re.findall("`(.*?)`", "".join(cells))}

    source = "".join(path.read_text(encoding="utf-8") for path in ROOT.glob("src/warpwave/**/*.py"))
    assert listed("Python") == {*ww.__all__, *compat._LIBRARIES, "finetune"}
    assert listed("Commands") == set(cli.COMMANDS)
    assert listed("Environment variables") == set(re.findall(r"WARPWAVE_[A-Z_]+", source))


@pytest.mark.gpu
@pytest.mark.slow
def test_the_variants_run_on_the_default_backend_of_a_gpu():
    assert_examples_run(VARIANTS)


def assert_examples_run(text):
    names = run_examples(text)
    assert names["out"].any()
    assert names["q"].grad.any()


def table_after(heading):
    rows = VARIANTS.split(heading)[1].split("\n\n")[0].splitlines()[2:]
    assert rows
    return [[re.findall("`(.*?)`", cell) for cell in row.split(" | ")] for row in rows]


@pytest.mark.parametrize(("refused", "rewritten"), [(a[0], b[0]) for a, b in table_after("| Instead of |")])
def test_what_a_mod_may_not_contain_raises_and_its_rewriting_runs(refused, rewritten):
    def attend(body):
        names = {
            "torch": torch,
            "math": math,
            "table": torch.rand(4, 65),
            "slopes": x[0, 0, :, 0],
            "medians": x[0, 1, :, 0],
        }
        return ww.attention(x, x, x, score_mod=eval(f"lambda score, b, h, q_idx, kv_idx: {body}", names))

    x = torch.randn(1, 12, 4, 8)
    with pytest.raises((TypeError, NotImplementedError), match="score_mod"):
        attend(refused)
    assert attend(rewritten).isfinite().all()


def test_every_ready_made_mask_is_listed():
    listed = [call.split("(")[0] for calls, _ in table_after("| Function | Query i sees |") for call in calls]
    assert sorted(listed) == sorted(ww.masks.__all__)


def anchors_of(path):
    """As GitHub makes them."""
    headings = re.findall(r"^#+ (.*)", re.sub(r"```.*?```", "", path.read_text(encoding="utf-8"), flags=re.S), re.M)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_to_files_and_their_headings(page):
    for target in re.findall(r"\]\((?!https?:)([^)]+)\)", re.sub(r"```.*?```", "", read_page(page), flags=re.S)):
        file, _, anchor = target.partition("#")
        path = PAGES[page].parent / file if file else PAGES[page]
        assert path.exists(), target
        assert not anchor or anchor in anchors_of(path), target


def test_the_readme_lists_every_page():
    listed = re.findall(r"\]\((docs/[^)#]+)", read_page("README").split("\n## Manual\n")[1])
    assert {Path(link).stem for link in listed} == PAGES.keys() - {"README"}
