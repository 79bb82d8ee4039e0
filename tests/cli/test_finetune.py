import json
import re
import shlex
import warnings
from pathlib import Path
from unittest import mock

import huggingface_hub.constants
import pytest

from tests.llm.tiny import save_model, sentences
from tests.llm.training.runs import unplotted
from tests.manual import section_of
from warpwave.cli.main import main
from warpwave.llm.settings import Settings
from warpwave.llm.training import demo


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return str(save_model(tmp_path_factory.mktemp("model")))


@pytest.fixture(autouse=True)
def folder_of_data(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    (tmp_path / "data.jsonl").write_text("\n".join(json.dumps({"text": text}) for text in sentences()))
    (tmp_path / "empty.txt").touch()
    (tmp_path / "latin.txt").write_bytes(b"caf\xe9")
    with unplotted():
        yield


def test_a_run_shows_progress_and_ends_with_its_report(model, tmp_path, capsys):
    assert main(["finetune", model, "data.jsonl", "--steps", "3", "--rank", "2", "--learning-rate", "0.01"]) == 0
    out = capsys.readouterr().out
    assert re.findall(r"^step (\d)/3 +loss \d", out, re.MULTILINE) == ["1", "2", "3"]
    before, after = re.search(r"held-out loss +([\d.]+) before, ([\d.]+) after", out).groups()
    assert float(after) < float(before)
    assert re.search(r"[\d,]+ tokens a second\npeak memory +[\d.]+ GiB\nbackend +(reference|portable|hopper)\n", out)
    assert json.loads((tmp_path / "adapter" / "adapter_config.json").read_text())["r"] == 2


def test_every_setting_has_a_flag_and_the_manual_lists_just_those(model):
    flags = (
        "--steps 9 --length 8 --batch 2 --learning-rate 1 --rank 3 --seed 4 --attention sdpa --checkpointing "
        "--accumulate 5 --schedule cosine --warmup 6 --no-patch --offload --parallel fsdp --save-every 7 --resume"
    )
    with mock.patch("warpwave.llm.finetune.finetune") as finetune:
        assert main(["finetune", model, "data.jsonl", *flags.split()]) == 0
    settings = Settings(9, 8, 2, 1.0, 3, 4, "sdpa", True, 5, "cosine", 6, False, True, "fsdp", 7, True)
    assert finetune.call_args.args == (model, Path("data.jsonl"), "adapter", settings)
    assert all(value != getattr(Settings(), name) for name, value in vars(settings).items())
    listed = re.findall(r"^\| `(--[a-z-]+)[^`]*` \|", section_of("finetune", "Options"), re.MULTILINE)
    assert sorted(listed) == sorted(["--output", *re.findall(r"--[a-z-]+", flags)])


def test_a_warning_is_one_line(model, capsys):
    with mock.patch("warpwave.llm.finetune.finetune", lambda *_, **__: warnings.warn("it is\nslow", stacklevel=1)):
        assert main(["finetune", model, "data.jsonl"]) == 0
    assert capsys.readouterr().err == "warpwave finetune: warning: it is slow\n"


def test_a_terminal_gets_a_progress_bar(model, capsys, monkeypatch):
    monkeypatch.setattr("sys.stderr.isatty", lambda: True)
    assert main(["finetune", model, "data.jsonl", "--steps", "3"]) == 0
    assert re.search(r"training: 100%.*3/3.*loss \d", capsys.readouterr().err)


def test_the_demonstration_takes_options_and_keeps_clear_of_a_real_adapter(model, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(demo, "MODEL", model)
    assert main(["finetune", "--steps", "2", "--length", "32"]) == 0
    assert "2 of up to 1 x 32 tokens" in capsys.readouterr().out
    assert (tmp_path / "demo-adapter" / "adapter_model.safetensors").is_file()
    assert not (tmp_path / "adapter").exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("MODEL", "give both MODEL and DATA"),
        ("MODEL ''", "give both MODEL and DATA"),
        ("MODEL data.jsonl --rank 100000000000000000000", "rank must be below 2^31"),
        ("MODEL absent.txt", "absent.txt: No such file"),
        ("MODEL empty.txt", "empty.txt is empty"),
        ("MODEL latin.txt", "latin.txt, line 1: cannot decode"),
        ("./absent data.jsonl", "there is no folder './absent'"),
        ("nobody/nothing data.jsonl", "'nobody/nothing' not found as a folder or on the Hub"),
        ("empty.txt data.jsonl", "empty.txt is a file"),
        ("MODEL data.jsonl --steps 0", "steps must be at least 1"),
        ("MODEL data.jsonl --learning-rate nan", "learning rate must be positive"),
        ("MODEL data.jsonl --output empty.txt", "empty.txt is not a folder"),
        ("MODEL data.jsonl --accumulate 0", "accumulate must be at least 1"),
        ("MODEL data.jsonl --save-every 0", "save_every must be at least 1"),
        ("MODEL data.jsonl --warmup 1000", "warmup must be at most the"),
        ("MODEL data.jsonl --resume", "adapter holds no checkpoint"),
        ("MODEL data.jsonl --parallel fsdp", "needs several processes: torchrun"),
        ("MODEL data.jsonl --output=", "--output is empty"),
    ],
)
def test_bad_input_gets_one_line_that_names_the_cause(model, arguments, message, tmp_path, capsys):
    assert main(["finetune", *(model if word == "MODEL" else word for word in shlex.split(arguments))]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert not (tmp_path / "adapter").exists()
