"""A checkpoint's tokenizer: as people save it, as old tools wrote it, and missing or damaged."""

import io
import json
import random
import shutil
import sys

import pytest

from tests.llm.generation import checkpoints, talkers
from tests.llm.generation.checkpoints import BOS, EOS
from tests.quant.formats import written
from warpwave.llm.vocabulary import Vocabulary
from warpwave.quant.formats.folder import Folder

TEXT = " ".join(talkers.WORDS)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return talkers.save(tmp_path_factory.mktemp("model"))


@pytest.fixture
def folder(saved, tmp_path):
    return shutil.copytree(saved.folder, tmp_path / "model")


def read(folder, family="llama", **config):
    return Vocabulary.of(Folder.local(folder), {"model_type": family, **config})


def change(file, **entries):
    file.write_text(json.dumps(json.loads(file.read_bytes()) | entries))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_saved_on_windows_read_the_same(folder, encoding):
    (folder / "chat_template.jinja").write_text("{{ messages[0].content }}\né")
    change(folder / "tokenizer_config.json", split_special_tokens="false", model_max_length="n/a")
    for name in ("tokenizer.json", "tokenizer_config.json", "chat_template.jinja"):
        (folder / name).write_bytes((folder / name).read_bytes().decode().replace("\n", "\r\n").encode(encoding))
    vocabulary = read(folder)
    assert vocabulary.encode(TEXT + "</s>") == [BOS, *TEXT.encode(), EOS]
    assert vocabulary.tokenizer.chat_template == "{{ messages[0].content }}\né"


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("tokenizer.json", None, "has no tokenizer: none of tokenizer.json"),
        ("tokenizer.json", b'{"version": "1.', "cannot read .*tokenizer.json: Unterminated string"),
        ("tokenizer.json", b"", "cannot read .*tokenizer.json"),
        ("tokenizer.json", b"{}", "cannot load the tokenizer of"),
        ("tokenizer.json", b"version https://git-lfs.github.com/spec/v1\n", "tokenizer.json: it is a Git LFS pointer"),
        ("tokenizer_config.json", b"[]", "tokenizer_config.json: it must hold a JSON object"),
    ],
)
def test_without_a_usable_tokenizer_ids_work_and_text_says_why_not(saved, folder, name, content, message):
    (folder / name).unlink() if content is None else (folder / name).write_bytes(content)
    model = talkers.load(folder, "cpu")
    assert model.generate([BOS, 5], temperature=0, max_new_tokens=2) == checkpoints.greedy(saved.twin, [BOS, 5], 2)
    for use in (model.generate, model.stream, model.chat, model.perplexity):
        with pytest.raises(ValueError, match=f"{message}.* Give another with tokenizer= or --tokenizer"):
            use("text")


def test_a_tokenizer_may_come_from_elsewhere(saved, folder, device):
    (folder / "tokenizer.json").unlink()
    for given in (saved.folder, str(saved.folder), checkpoints.byte_tokenizer()):
        text = talkers.load(folder, device, tokenizer=given).generate("one", temperature=0, max_new_tokens=3)
        assert text == talkers.continuation(saved.twin, "one", 3)
    with pytest.raises(ValueError, match="has no tokenizer"):
        talkers.load(saved.folder, device, tokenizer=folder)
    with pytest.raises(TypeError, match="tokenizer must be a folder"):
        talkers.load(saved.folder, device, tokenizer=5)


def test_code_in_a_checkpoint_is_never_run(folder):
    (folder / "own.py").write_text(f"open({str(folder / 'ran')!r}, 'w').close()")
    change(folder / "tokenizer_config.json", auto_map={"AutoTokenizer": ["own.Own", None]})
    assert read(folder).encode("a") == [BOS, 97]
    assert not (folder / "ran").exists()


def test_a_reply_ends_at_any_token_that_a_file_lists(folder):
    (folder / "generation_config.json").write_text('{"eos_token_id": [7, "8", 9.0]}', encoding="utf-8-sig")
    assert read(folder, eos_token_id=6).stop_tokens == {6, 7, 8, 9, EOS}
    (folder / "generation_config.json").write_text('{"eos_token_id": "</s>"}')
    with pytest.raises(ValueError, match=r"generation_config\.json: eos_token_id is '</s>'"):
        read(folder)


@pytest.mark.parametrize("closes", [False, True])
def test_a_prompt_has_one_start_and_only_the_end_that_was_typed(closes):
    tokenizer = talkers.byte_fallback()
    tokenizer.add_eos_token = closes
    vocabulary, the = Vocabulary(tokenizer), tokenizer.convert_tokens_to_ids("▁the")
    assert [vocabulary.encode(text) for text in ("", "the", "<s> the", "the</s>")] == [
        [1],
        [1, the],
        [1, the],
        [1, the, 2],
    ]


def test_the_beginning_of_a_text_has_the_tokens_that_the_whole_has():
    vocabulary, choose = Vocabulary(talkers.byte_fallback()), random.Random(0)
    vocabulary.tokenizer.add_tokens(["=" * 100])
    text = " ".join(choose.choices([*talkers.WORDS, *["=" * 100] * 20], k=1000))
    whole = vocabulary.encode(text)
    for count in (1, 2, 17, 300, len(whole) - 1, len(whole) + 1):
        assert vocabulary.beginning(text, count) == whole[:count]


def test_a_byte_level_vocabulary_under_llama_2s_class_keeps_its_spaces(folder):
    change(folder / "tokenizer_config.json", tokenizer_class="LlamaTokenizerFast")  # as in DeepSeek's distillations
    vocabulary = read(folder)
    assert vocabulary.encode(TEXT) == [BOS, *TEXT.encode()]
    assert vocabulary.decode(list(TEXT.encode())) == TEXT


def test_vocab_json_serves_with_its_merges_and_not_without(tmp_path):
    tokenizer = talkers.merged_bytes()
    tokenizer.backend_tokenizer.model.save(str(tmp_path))
    assert read(tmp_path, "qwen2").encode("the cat 日本語") == tokenizer.encode("the cat 日本語")
    (tmp_path / "merges.txt").unlink()
    with pytest.raises(ValueError, match=r"merges\.txt is missing"):
        read(tmp_path, "qwen2").encode("the")


def test_a_large_vocabulary_is_not_taken_for_a_faulty_one_of_mistrals(folder):
    content = json.loads((folder / "tokenizer.json").read_bytes())
    content["model"]["vocab"] |= {f"word{number}": number for number in range(checkpoints.VOCAB, 100_100)}
    (folder / "tokenizer.json").write_text(json.dumps(content))
    tokenizer = read(folder).tokenizer
    assert len(tokenizer) > 100_000
    assert not hasattr(tokenizer, "fix_mistral_regex")  # Transformers sets this as it warns.


@pytest.fixture(scope="module")
def pieces():
    """A SentencePiece model that is trained as Llama's was."""
    pytest.importorskip("google.protobuf")
    library, model = pytest.importorskip("sentencepiece"), io.BytesIO()
    choose = random.Random(0)
    library.SentencePieceTrainer.train(
        sentence_iterator=(" ".join(choose.choices(talkers.WORDS[:4], k=6)) for _ in range(50)),
        model_writer=model,
        model_type="bpe",
        vocab_size=285,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        minloglevel=2,
    )
    return library.SentencePieceProcessor(model_proto=model.getvalue())


@pytest.mark.parametrize("family", ["llama", "mistral"])
@pytest.mark.parametrize(
    "settings",
    [
        None,
        {
            "tokenizer_class": "LlamaTokenizer",
            "add_bos_token": True,
            "eos_token": {"__type": "AddedToken", "content": "</s>"},
        },
        {"tokenizer_class": "LLaMATokenizer", "bos_token": "", "eos_token": "", "unk_token": ""},
    ],
    ids=["alone", "llama 2", "llama 1"],
)
def test_a_tokenizer_model_alone_splits_text_as_sentencepiece_does(pieces, tmp_path, family, settings):
    (tmp_path / "tokenizer.model").write_bytes(pieces.serialized_model_proto())
    if settings:
        written.write_json(tmp_path / "tokenizer_config.json", settings)
    vocabulary = read(tmp_path, family)
    assert vocabulary.encode(TEXT) == pieces.encode(TEXT, add_bos=True)
    assert vocabulary.decode(pieces.encode(TEXT, add_bos=True, add_eos=True)) == TEXT
    assert vocabulary.stop_tokens == {2}


def test_a_truncated_tokenizer_model_is_named(pieces, tmp_path):
    (tmp_path / "tokenizer.model").write_bytes(pieces.serialized_model_proto()[:999])
    with pytest.raises(ValueError, match=r"tokenizer\.model: it is not a whole SentencePiece model"):
        read(tmp_path).encode("the")


def test_sentencepiece_is_asked_for_only_where_it_is_needed(folder, monkeypatch):
    monkeypatch.setitem(sys.modules, "sentencepiece", None)
    (folder / "tokenizer.model").write_bytes(b"\n")
    assert read(folder).encode("a") == [BOS, 97]
    (folder / "tokenizer.json").unlink()
    with pytest.raises(ValueError, match="pip install sentencepiece protobuf"):
        read(folder).encode("a")
