"""Small tokenizers and chat templates, and a corpus's batches read back as text."""

import itertools
import json
from typing import NamedTuple

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from tests.llm.tiny import sentences
from warpwave.llm.training.data import IGNORED, open_corpus

SPECIAL = ["<end>", "<start>", "<turn>", "<done>", "<user>", "<bot>", "<tool>"]
TURNS = (
    "{{ bos_token }}{% if tools %}{{ tools | map(attribute='function') | map(attribute='name') | join(' ') }}"
    "{% endif %}{% for m in messages %}<turn>{{ m.role }}:{{ m.content }}"
    "{% for call in m.tool_calls %}{{ call.function.name }}{{ call.function.arguments | tojson }}{% endfor %}"
    "<done>{{ '\\n' }}{% endfor %}{% if add_generation_prompt %}<turn>assistant:{% endif %}"
)


def save_tokenizer(folder, template=TURNS, kind="bytes", stops=()):
    """All that a corpus needs of a model. "trimmed" leaves spaces out of its offsets; "spaces" is SentencePiece's."""
    tokenizer = Tokenizer(models.BPE())
    if kind == "spaces":
        options = {"prepend_scheme": "first", "split": False}
        tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Metaspace(**options), decoders.Metaspace(**options)
        alphabet = [*map(chr, range(32, 127)), *"\né日🙂"]
    else:
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        tokenizer.decoder, alphabet = decoders.ByteLevel(), pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=330, special_tokens=SPECIAL, initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator([*sentences(), *["aaaaaaaa"] * 50], trainer)
    steps = [processors.ByteLevel(trim_offsets=True, add_prefix_space=False)] if kind == "trimmed" else []
    opening = processors.TemplateProcessing(single="<start> $A", special_tokens=[("<start>", 1)])
    tokenizer.post_processor = processors.Sequence([*steps, opening])
    names = {"bos_token": "<start>", "eos_token": "<end>", "chat_template": template}
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, **names).save_pretrained(folder)
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [SPECIAL.index(x) for x in stops]}))
    return folder


def chat(*texts, **fields):
    roles = itertools.cycle(["user", "assistant"])
    return {"messages": [{"role": next(roles), "content": text} for text in texts], **fields}


def jsonl(records):
    return "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records)


class Read(NamedTuple):
    training: list
    held_out: list
    notes: list[str]
    fingerprint: str

    def same_as(self, other):
        ours, theirs = (
            [[part.tolist() for part in x] for x in read.training + read.held_out] for read in (self, other)
        )
        return ours == theirs and self.fingerprint == other.fingerprint


def read(data, source, length=256, batch=2, seed=0):
    """One pass."""
    notes = []
    with open_corpus(data, source, length=length, batch=batch, seed=seed, say=notes.append) as corpus:
        training = list(itertools.islice(corpus.batches(), corpus.first_pass))
        return Read(
            training, corpus.held_out, [line.removeprefix("note").strip() for line in notes], corpus.fingerprint
        )


def examples(batches):
    """The ids and the labels of each document in the rows, padding aside."""
    for batch in batches:
        for ids, positions, labels in zip(*batch, strict=True):
            starts = positions.eq(0).nonzero()[1:, 0]
            for part, wanted in zip(ids.tensor_split(starts), labels.tensor_split(starts), strict=True):
                if wanted.ne(IGNORED).any():
                    assert wanted.eq(IGNORED).logical_or(wanted == part).all()
                    yield part.tolist(), wanted.tolist()


def shown(batches, source):
    """Each example as text, with «» around what has a loss."""
    tokenizer, texts = AutoTokenizer.from_pretrained(source), []
    for ids, labels in examples(batches):
        runs = itertools.groupby(zip(ids, labels, strict=True), lambda pair: pair[1] != IGNORED)
        texts.append("".join(("«{}»" if x else "{}").format(tokenizer.decode([i for i, _ in run])) for x, run in runs))
    return texts


def learnt(record, source, **options):
    """The examples that a record gives, as `shown` has them, and the notes."""
    result = read([record] * 8, source, **options)
    return sorted(set(shown(result.training, source))), result.notes
