import argparse
import inspect
import io
import json
import sys

import huggingface_hub.constants
import pytest
import torch

import warpwave as ww
from tests.cli.talking import feed, start
from tests.llm.generation import talkers
from warpwave.cli import console, loading
from warpwave.cli.main import main
from warpwave.llm.engine import Engine


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return talkers.save(tmp_path_factory.mktemp("model"))


@pytest.fixture
def generate(saved, device, capsys, tmp_path, monkeypatch):
    """Returns the exit status, stdout and stderr."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    feed(monkeypatch, b"", terminal=True)

    def generate(*arguments, model=saved.folder):
        usual = ["--temperature", "0", "--max-new-tokens", "5", *talkers.flags(device)]
        return main(["generate", str(model), *usual, *arguments]), *capsys.readouterr()

    return generate


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_prompt_is_an_argument_a_file_or_stdin(saved, generate, tmp_path, monkeypatch, encoding):
    wanted = (0, talkers.continuation(saved.twin, "né\nhere", 5) + "\n", "")
    (tmp_path / "prompt.txt").write_bytes(data := "né\r\nhere\r\n".encode(encoding))
    for arguments in (
        ["né\nhere"],
        ["--prompt", "né\nhere"],
        ["--prompt-file", "prompt.txt"],
        ["--prompt-file", "-"],
        [],
    ):
        feed(monkeypatch, data)
        assert generate(*arguments) == wanted


def test_several_prompts_come_out_in_their_order(saved, generate, tmp_path):
    (tmp_path / "prompt.txt").write_text("the last")
    prompts, arguments = ["one", "", "3", "the last"], ["one", "", "--prompt", "3", "--prompt-file", "prompt.txt"]
    texts = [talkers.continuation(saved.twin, prompt, 5) for prompt in prompts]
    assert generate(*arguments)[1] == "".join(f"==> prompt {n} <==\n{text}\n" for n, text in enumerate(texts, 1))
    records = [json.loads(line) for line in generate(*arguments, "--json")[1].splitlines()]
    assert records == [{"prompt": prompt, "text": text} for prompt, text in zip(prompts, texts, strict=True)]


def test_chat_applies_the_template(saved, generate):
    assert generate("--chat", "one")[1] == talkers.answer(saved.twin, talkers.turns("one"), 5) + "\n"
    system = [{"role": "system", "content": "Be brief."}]
    wanted = [talkers.answer(saved.twin, system + talkers.turns(prompt), 5) for prompt in ("one", "two")]
    assert generate("one", "two", "--system", "Be brief.")[1].splitlines()[1::2] == wanted


@pytest.mark.parametrize(
    "more", [{}, {"top_k": 4}, {"top_p": 0.2}, {"min_p": 0.5}, {"repetition_penalty": 9}, {"stop": "s"}]
)
def test_the_samplers_flags_are_the_keywords(saved, generate, device, more):
    usual = {"temperature": 0.5, "seed": 3, "max_new_tokens": 30}
    model, prompt = talkers.load(saved.folder, device), talkers.LETTERS.decode()
    wanted = model.generate(prompt, **usual | more)
    assert not more or wanted != model.generate(prompt, **usual)
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in (usual | more).items()]
    assert generate(prompt, *flags)[1] == wanted + "\n"


def test_the_loading_flags_are_the_keywords_of_load():
    def options(line):
        loading.add_arguments(parser := argparse.ArgumentParser())
        return loading.options(parser.parse_args(line.split()))

    keywords = set(inspect.signature(ww.load).parameters) - {"folder_or_hub_id", "progress"}
    flags = " ".join(f"--{name.replace('_', '-')} 2" for name in keywords - {"fused", "graphs", "rope_scaling"})
    assert options(f"{flags} --no-fusions --no-graphs --rope-scaling none").keys() == keywords
    assert options("") == {}
    assert options("--no-fusions --context 64") == {"fused": False, "context": 64}
    for text in ("yarn:4", "YaRN:4.0", '{"rope_type":"yarn","factor":4}'):
        assert options(f"--rope-scaling {text}") == {"rope_scaling": {"rope_type": "yarn", "factor": 4}}
    for text in ("yarn", "4", "{yarn"):
        with pytest.raises(SystemExit):
            options(f"--rope-scaling {text}")


@pytest.mark.parametrize(
    ("model", "arguments", "message"),
    [
        (None, "", "there is no prompt"),
        (None, "--prompt-file absent.txt", "absent.txt: No such file"),
        (None, "--prompt-file latin.txt", "cannot decode latin.txt at byte 3"),
        (None, "x --template absent.jinja", "absent.jinja: No such file"),
        (None, "12345678 --context 8", "the prompt has 9 tokens, which leaves no room for a reply in the context of 8"),
        (None, "x --adapter .", "is not an adapter"),
        (None, "x --tokenizer .", "has no tokenizer"),
        ("./absent", "x", "there is no folder './absent'"),
        ("nobody/nothing", "x", "'nobody/nothing' not found as a folder or on the Hub"),
        ("./absent", "x --top-p 2", "top_p is 2.0"),
    ],
)
def test_bad_input_is_one_line(saved, generate, tmp_path, model, arguments, message):
    (tmp_path / "latin.txt").write_bytes(b"caf\xe9 ")
    status, out, err = generate(*arguments.split(), model=model or saved.folder)
    assert (status, out, err.count("\n")) == (1, "", 1)
    assert err.startswith("warpwave generate: error: ") and message in err


def test_running_out_of_memory_says_what_to_lower(generate, device, monkeypatch):
    monkeypatch.setattr(Engine, "extend", lambda *_: torch.empty(2**50, dtype=torch.uint8, device=device))
    status, out, err = generate("x")
    assert (status, out, err.count("\n")) == (1, "", 1)
    assert f"{'computer' if device == 'cpu' else 'GPU'} ran out of memory; lower --chunk, --context" in err


def test_logits_that_are_not_finite_are_an_error_and_no_text(generate, monkeypatch):
    monkeypatch.setattr(Engine, "extend", lambda *given, extend=Engine.extend: extend(*given) * torch.nan)
    status, out, err = generate("x")
    assert (status, out, err.count("\n")) == (1, "", 1)
    assert "logits are not finite" in err


def test_a_warning_is_one_plain_line(saved, generate):
    status, out, err = generate("one", "--context", "6")
    assert (status, out, err.count("\n")) == (0, talkers.continuation(saved.twin, "one", 2) + "\n", 1)
    assert err.startswith("warpwave generate: warning: the reply was cut off after 2 tokens")


def test_what_a_terminal_cannot_encode_is_a_question_mark(monkeypatch):
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), encoding="latin-1"))
    console.write("é😀")
    assert sys.stdout.buffer.getvalue() == b"\xe9?"


@pytest.mark.slow
def test_with_no_triton_the_commands_run_and_a_closed_pipe_is_quiet(saved, tmp_path):
    (tmp_path / "data.txt").write_text("some text")
    code = """
model, data, flags = *sys.argv[1:], ["--device", "cpu"]
main(["perplexity", model, data, *flags])
main(["generate", model, "one", "--temperature", "0", "--max-new-tokens", "5", *flags])
sys.exit(main(["generate", model, "--temperature", "0", *flags]))
"""
    with start(code, [saved.folder, tmp_path / "data.txt"], "cpu") as process:
        lines = [process.stdout.readline().decode() for _ in range(2)]
        process.stdout.close()
        process.stdin.write(b"two")
        process.stdin.close()
        assert (process.stderr.read(), process.wait()) == (b"", 141)
    assert lines[0].endswith(" over 9 tokens\n")
    assert lines[1] == talkers.continuation(saved.twin, "one", 5) + "\n"
