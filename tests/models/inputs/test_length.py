"""A hopeless text is refused early, and one that fits never is."""

import json
import shutil
import subprocess
import sys

import pytest
import transformers
from tokenizers import AddedToken, Regex, Tokenizer, models, normalizers, pre_tokenizers

from mmbatch.models.errors import RowError
from mmbatch.models.inputs import chat, length
from mmbatch.models.inputs.chat import ChatFormat
from mmbatch.models.inputs.message import Message
from tests.support.tiny import TEXT_TEMPLATE, make_tokenizer

PIECE = 1000
UNITS = ["Is there a cat? ", "image", "猫が", "a", " ", "\n", "123", "🐈", "<|im_end|>", "e\u0301"]
MARKS = ["<|im_start|>", "<|im_end|>"]


def wrapped(backend, **stripping):
    backend.add_special_tokens([AddedToken(mark, **stripping) for mark in MARKS])
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend)


def in_threes():
    """Digits are grouped from a number's start, so a cut at any other place would add tokens."""
    merges = [("1", "2"), ("12", "3")]
    vocabulary = {name: number for number, name in enumerate(["?", "1", "2", "3", "12", "123"])}
    backend = Tokenizer(models.BPE(vocabulary, merges, unk_token="?"))
    backend.pre_tokenizer = pre_tokenizers.Split(Regex(r"\d{1,3}"), "isolated")
    return wrapped(backend, lstrip=True, rstrip=True)


def unigram():
    """It joins unknown characters into one token, and drops repeated spaces."""
    pieces = [(piece, -1.0) for piece in ["?", "▁", "a", "aaaa", "▁cat", "image", "é"]]
    backend = Tokenizer(models.Unigram(pieces, 0))
    backend.normalizer = normalizers.Sequence(
        [normalizers.NFKC(), normalizers.Replace(Regex(" +"), " ")]
    )
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    return wrapped(backend)


@pytest.fixture
def small_pieces(monkeypatch):
    monkeypatch.setattr(length, "PIECE_CHARACTERS", PIECE)
    monkeypatch.setattr(chat, "PIECE_CHARACTERS", PIECE)
    monkeypatch.setattr(chat, "MESSAGES_AT_FIRST", 8)


@pytest.mark.parametrize("make", [lambda: make_tokenizer(MARKS), in_threes, unigram])
def test_a_prompt_that_just_fits_is_never_refused(small_pieces, make):
    tokenizer = make()
    for unit in UNITS:
        turns = [Message(role, [unit * 3]) for role in ["user", "assistant"] * 100]
        for messages in ([Message("user", [unit * (9000 // len(unit))])], turns):
            tokens = ChatFormat(tokenizer, TEXT_TEMPLATE, {}, 10**9).prompt(messages).token_ids
            tight = ChatFormat(tokenizer, TEXT_TEMPLATE, {}, len(tokens) + 1)
            assert tight.prompt(messages).token_ids == tokens


def test_what_the_template_drops_does_not_count(small_pieces):
    template = "{% for m in messages %}{{ m.content.split('Answer:')[-1] }}{% endfor %}"
    tight = ChatFormat(make_tokenizer(MARKS), template, {}, 10)
    assert len(tight.prompt([Message("user", ["think " * 9000 + "Answer:a"])]).token_ids) == 1


def test_a_hopeless_chat_is_not_rendered_whole(small_pieces):
    turns = [Message(role, ["a cat"]) for role in ["user", "assistant"] * 1000]
    template = "{{ raise_exception('all of it') if messages | length > 999 }}" + TEXT_TEMPLATE
    with pytest.raises(RowError, match="context length of 500"):
        ChatFormat(make_tokenizer(MARKS), template, {}, 500).prompt(turns)


UNDER_A_CAP = """
import resource, sys
from pathlib import Path
import psutil
from mmbatch.models.errors import RowError
from mmbatch.models.families.text import TextModel
from mmbatch.models.inputs.message import Message

family = TextModel(Path(sys.argv[1]), {})
family.prompt([Message("user", ["warm"])])
cap = psutil.Process().memory_info().vms + 400 * 2**20
resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
for unit in sys.argv[2:]:
    try:
        family.prompt([Message("user", [unit * (10**7 // len(unit.encode()))])])
    except RowError as error:
        print(error)
"""


def test_ten_megabytes_under_a_cap_on_memory(checkpoint, tmp_path):
    model = shutil.copytree(checkpoint("llama"), tmp_path / "model")
    config = json.loads((model / "config.json").read_text())
    (model / "config.json").write_text(json.dumps(config | {"max_position_embeddings": 131072}))
    units = ["Is there a cat? ", "猫が", "a", "<|im_end|>"]
    command = [sys.executable, "-c", UNDER_A_CAP, model, *units]
    lines = subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines()
    assert [line.endswith("context length of 131072") for line in lines] == [True] * len(units)
