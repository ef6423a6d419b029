"""What transformers made of a model's files is remembered, and stands in for it exactly."""

import json
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import version

import pytest
import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from mmbatch import JobError
from mmbatch.models.cache_folder import cache_folder
from mmbatch.models.families import memo
from mmbatch.models.families.base import Family
from mmbatch.models.families.memo import Memo
from mmbatch.models.families.memo.config import config_record, remembered_config
from mmbatch.models.families.memo.tokenizer import RememberedTokenizer, tokenizer_record
from mmbatch.models.nn.layers.self_attention import sliding_window
from mmbatch.pipeline import protocol
from mmbatch.pipeline.keys import digest_of
from mmbatch.pipeline.stages.prepare import PrepareStage
from tests.support.jobs import questions
from tests.support.media import melody, photo, wav

RUN_AND_LIST_MODULES = """
import json, sys
import mmbatch
report = mmbatch.run(json.loads(sys.argv[1]))
print(json.dumps([report["rows_answered"], report["store_hits"], list(sys.modules)]))
"""


def refuse_to_load(monkeypatch, *names):
    def refuse(family):
        raise AssertionError("transformers was asked")

    classes = [Family]
    for family_class in classes:
        classes += family_class.__subclasses__()
        for name in vars(family_class).keys() & names:
            monkeypatch.setattr(family_class, name, property(refuse))


@pytest.mark.parametrize(
    "name", ["smolvlm", "idefics3", "qwen2_5_vl", "qwen3_vl", "qwen3_5", "phi4", "llama", "whisper"]
)
def test_a_warm_run_answers_as_one_without_a_memo(jobs, checkpoint, monkeypatch, name):
    jobs.model = checkpoint(name)
    rows = questions(2, 1)
    keys = {}
    if name == "llama":
        rows = [{"question": "Is there a cat?"}]
        keys = {"prompt": "{question}"}
    elif name == "whisper":
        rows = [{"audio": wav(melody(0))}]
        keys = {"prompt": "{audio}", "audio": {"language": "english"}}
    with monkeypatch.context() as patch:
        patch.setattr(protocol, "Memo", lambda *place: None)
        without = jobs.run(rows, store=jobs.folder / "other", **keys)
    assert not list(cache_folder().glob("memos-*"))
    assert jobs.run(rows, **keys).rows == without.rows
    refuse_to_load(
        monkeypatch, "processor", "original_config", "original_tokenizer", "_original_generation"
    )
    warm = jobs.run(rows, **keys)
    assert warm.column("error") == [None] * len(rows)
    assert warm.rows == without.rows
    for index in range(len(rows)):
        assert warm.trace(index).prompt == without.trace(index).prompt
        torch.testing.assert_close(warm.trace(index).logits, without.trace(index).logits)


def test_a_warm_run_imports_no_processor_and_no_model(jobs):
    source = jobs.folder / "rows.jsonl"
    (jobs.folder / "photo.png").write_bytes(photo(0))
    source.write_text(json.dumps({"image": "photo.png", "question": "What?"}))
    jobs.run(source)
    job = json.dumps(jobs.settings(input=source), default=str)
    printed = subprocess.check_output([sys.executable, "-c", RUN_AND_LIST_MODULES, job])
    answered, hits, modules = json.loads(printed)
    assert (answered, hits) == (1, 1)
    slow = ("transformers.models.", "transformers.modeling_utils", "torchvision", "torch._dynamo")
    assert [module for module in modules if module.startswith((*slow, "av."))] == []


def test_the_processor_loads_before_the_first_parcel_only_if_an_item_is_new(jobs, monkeypatch):
    loaded = []
    prepare = PrepareStage.prepare

    def watching(stage, parcel):
        loaded.append("processor" in vars(stage.family))
        return prepare(stage, parcel)

    jobs.run(questions(1, 1))
    monkeypatch.setattr(PrepareStage, "prepare", watching)
    jobs.run(questions(1, 2))
    jobs.run([{"image": photo(1), "question": "What?"}])
    assert loaded == [False, True]


def test_new_items_behind_a_stored_one_are_answered(jobs):
    rows = sorted(questions(4, 1), key=lambda row: digest_of(row["image"]))
    jobs.run(rows[:1])
    mixed = jobs.run(rows)
    assert (mixed.report["store_hits"], mixed.report["media_encoded"]) == (1, 3)
    assert mixed.rows == jobs.run(rows, store=jobs.folder / "other").rows


def test_wrong_settings_are_refused_after_right_ones_have_passed(jobs):
    jobs.run(questions(1, 1))
    for _ in range(2):
        with pytest.raises(JobError, match="has no 'sise'"):
            jobs.run(questions(1, 1), processor={"sise": 1})


def test_a_changed_model_file_is_noticed(jobs):
    jobs.model = shutil.copytree(jobs.model, jobs.folder / "model")
    before = jobs.run(questions(1, 1)).trace(0).prompt
    template = jobs.model / "chat_template.jinja"
    template.write_text("Describe " + template.read_text())
    assert len(jobs.run(questions(1, 1)).trace(0).prompt) > len(before)


@pytest.mark.parametrize(
    "damage", [lambda data: b"", lambda data: data[:-1], lambda data: data[:-2] + b"7]"]
)
def test_a_damaged_entry_is_made_again(tmp_path, damage):
    Memo(tmp_path, None, "a").recall("name", lambda: [1])
    assert Memo(tmp_path, None, "a").recall("name", lambda: [2]) == [1]
    (entry,) = cache_folder().glob("memos-*/*/*")
    entry.write_bytes(damage(entry.read_bytes()))
    assert Memo(tmp_path, None, "a").recall("name", lambda: [3]) == [3]
    assert Memo(tmp_path, None, "a").recall("name", lambda: [4]) == [3]


@pytest.mark.parametrize("library", ["mmbatch", "transformers", "tokenizers"])
def test_another_version_of_a_library_is_noticed(tmp_path, monkeypatch, library):
    Memo(tmp_path, None, "a").recall("name", lambda: 1)
    monkeypatch.setattr(memo, "_version_of", lambda name: version(name) + "1" * (name == library))
    assert Memo(tmp_path, None, "a").recall("name", lambda: 2) == 2


def test_writers_of_one_entry_never_get_each_other_s_value(tmp_path):
    def is_own(number):
        value = [number % 3] * (20_000 + number % 3)
        return Memo(tmp_path, None, str(number % 3)).recall("name", lambda: value) == value

    with ThreadPoolExecutor(4) as threads:
        assert all(threads.map(is_own, range(60)))


def test_a_cache_that_cannot_be_written_only_costs_time(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "file"))
    assert Memo(tmp_path, None, "a").recall("name", lambda: 1) == 1


def stand_in_for(config):
    return remembered_config(json.loads(json.dumps(config_record(config))), lambda: config)


def test_a_configuration_keeps_its_aliases_and_what_json_cannot_hold():
    config = stand_in_for(transformers.WhisperConfig(d_model=48, pair=(1, 2)))
    assert (config.hidden_size, config.pair, config.id2label[0]) == (48, (1, 2), "LABEL_0")
    assert config.get_text_config() is config
    assert not hasattr(config, "num_experts")


def test_a_key_that_the_model_ignores_stays_ignored():
    windowed = {"sliding_window": 8, "use_sliding_window": True, "max_window_layers": 0}
    assert sliding_window(stand_in_for(transformers.Qwen2Config(**windowed)), 0) == 8
    assert sliding_window(stand_in_for(transformers.LlamaConfig(**windowed)), 0) is None


@pytest.mark.parametrize("name", ["smolvlm", "qwen3_vl", "phi4", "llama"])
def test_the_tokenizer_s_stand_in_equals_it(checkpoint, name):
    real = transformers.AutoTokenizer.from_pretrained(checkpoint(name))
    real.backend_tokenizer.enable_truncation(2)  # as some files ask, and transformers ignores
    light = RememberedTokenizer(tokenizer_record(real))
    text = f"Is it , é {real.all_special_tokens[0]} a cat ?"
    for split in (True, False):
        ids = real.encode(text, add_special_tokens=False, split_special_tokens=split)
        assert light.encode(text, add_special_tokens=False, split_special_tokens=split) == ids
        for skip in (True, False):
            expected = real.decode(ids, skip_special_tokens=skip)
            assert light.decode(ids, skip_special_tokens=skip) == expected
    assert light.get_added_vocab() == real.get_added_vocab()
    template = "|".join(f"{{{{ {token} }}}}" for token in [*real.special_tokens_map, "unk_token"])
    chat = {"conversation": [{"role": "user", "content": "a"}], "chat_template": template}
    rendered = light.apply_chat_template(**chat, tokenize=False)
    assert rendered == real.apply_chat_template(**chat, tokenize=False)
    assert rendered.strip("|")


def test_a_tokenizer_that_does_more_has_no_stand_in(checkpoint):
    whisper = transformers.WhisperTokenizer.from_pretrained(checkpoint("whisper"))
    assert tokenizer_record(whisper) is None
    backend = Tokenizer(models.WordLevel({"a": 0, ",": 1, "b": 2}, unk_token="a"))
    backend.pre_tokenizer = pre_tokenizers.Whitespace()
    backend.decoder = decoders.WordPiece(cleanup=False)
    for cleans in (True, False):
        tokenizer = transformers.TokenizersBackend(
            tokenizer_object=backend, clean_up_tokenization_spaces=cleans
        )
        assert (tokenizer_record(tokenizer) is None) == cleans
