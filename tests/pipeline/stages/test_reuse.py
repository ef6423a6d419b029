"""Each piece of work is done once, and keys never confuse two inputs."""

import os
import shutil

import pytest
import torch

from mmbatch.jobs.run.feeding.parcel_sizes import ParcelSizes
from mmbatch.models.families.smolvlm import SmolVLM
from mmbatch.pipeline.keys import hash_fields
from mmbatch.pipeline.stages import prepare
from mmbatch.pipeline.stages.embedding_cache import EmbeddingCache
from mmbatch.pipeline.stages.replica import Replica
from mmbatch.pipeline.store.store import Store
from tests.support import tiny
from tests.support.jobs import SYSTEM, assert_matches, chat_of, questions
from tests.support.media import photo

WORK = ("media_items", "media_unique", "media_decoded", "media_encoded", "store_hits")


def work(result):
    return tuple(result.report[name] for name in WORK)


def differ(first, second):
    return (first - second).abs().max() > 0.01


def chats(rows):
    return [chat_of(row["image"], row["question"]) for row in rows]


@pytest.fixture
def decodes(monkeypatch):
    calls, process = [], SmolVLM.process
    monkeypatch.setattr(SmolVLM, "process", lambda *args: calls.append(1) or process(*args))
    return calls


@pytest.mark.parametrize("kv_tokens", [None, 192])
def test_every_distinct_prefix_is_computed_once(jobs, kv_tokens):
    rows = questions(photos=6, each=6)
    result = jobs.run(rows, system=SYSTEM, engine={"kv_tokens": kv_tokens}, max_tokens=1)
    prefixes = set()
    for index, row in enumerate(rows):
        prompt = result.trace(index).prompt
        first = prompt.index(min(t for t in prompt if prompt.count(t) == 6))  # the fake token
        prefixes |= {
            (tuple(prompt[: n + 1]), n >= first and row["image"]) for n in range(len(prompt))
        }
    assert len(prefixes) <= result.report["prefill_tokens"] <= len(prefixes)


@pytest.mark.parametrize("prompt", ["{image}{question}", "{question}{image}"])
def test_each_item_is_decoded_once_even_across_parcels(jobs, decodes, prompt):
    assert work(jobs.run(questions(5, 4), prompt=prompt)) == (20, 5, 5, 5, 0)
    assert len(decodes) == 5


def test_a_hit_ships_no_pixels_and_loads_no_encoder(jobs, decodes, monkeypatch):
    assert jobs.run(questions()).report["shipped_bytes"] > 0
    monkeypatch.setattr(SmolVLM, "load_encoder", lambda *arguments: pytest.fail("it was called"))
    warm = jobs.run(questions(), prompt="{image}Again: {question}")
    assert work(warm) == (9, 3, 0, 0, 3)
    assert (warm.report["shipped_bytes"], len(decodes)) == (0, 3)


def test_start_up_processes_and_encodes_nothing(jobs, monkeypatch):
    for name in ("process", "load_encoder"):
        monkeypatch.setattr(SmolVLM, name, lambda *arguments: pytest.fail("it was called"))
    assert jobs.run(questions(), prompt="{question}").report["rows_failed"] == 0


def test_identical_requests_are_answered_once(jobs):
    one, many = jobs.run(questions()[:1]), jobs.run(questions()[:1] * 7)
    assert many.column("response") == one.column("response") * 7
    assert many.report["output_tokens"] == one.report["output_tokens"]
    assert many.report["prompt_tokens"] == 7 * one.report["prompt_tokens"]


def clearing_store(monkeypatch, folder, times):
    generate, left = Replica.generate, [times]

    def clear_first(self, handoffs, **options):
        if handoffs and left[0]:
            left[0] -= 1
            store = Store(folder, 10**9)
            store.clear()
            store.close()
        return generate(self, handoffs, **options)

    monkeypatch.setattr(Replica, "generate", clear_first)


def test_a_late_miss_is_sent_again(jobs, monkeypatch):
    rows = questions()
    jobs.run(rows)
    clearing_store(monkeypatch, jobs.folder / "store", times=2)
    result = jobs.run(rows)
    assert result.report["late_misses"] > 0
    assert result.report["media_encoded"] == 3
    assert_matches(result, jobs.model, chats(rows))


def test_endless_misses_fail_the_row_and_end(jobs, monkeypatch):
    monkeypatch.setattr(EmbeddingCache, "embeddings", lambda self, key: None)
    assert "vanished from the store" in jobs.run(questions()[:1]).rows[0]["error"]


def test_a_shipment_over_its_cap_defers_rows(jobs, monkeypatch):
    sizes, encode = [], ParcelSizes.note_encoded
    monkeypatch.setattr(prepare, "SHIPMENT_BYTES", 1)
    monkeypatch.setattr(
        ParcelSizes,
        "note_encoded",
        lambda self, done: sizes.append(len(done.stored)) or encode(self, done),
    )
    rows = questions(12, 2)
    result = jobs.run(rows)
    assert max(sizes) == 1
    assert_matches(result, jobs.model, chats(rows))


def test_images_of_one_size_and_their_order(jobs):
    a, b = photo(1), photo(2)
    rows = [{"image": images, "question": "Why?"} for images in ([a], [b], [a, b], [b, a])]
    result = jobs.run(rows)
    assert differ(result.first_logits(0), result.first_logits(1))
    assert differ(result.first_logits(2), result.first_logits(3))
    assert len(set(result.column("request_hash"))) == 4


def test_files_that_differ_in_the_last_byte(jobs):
    content = b"P6 2 2 255\n" + bytes(11)
    result = jobs.run([{"image": content + end, "question": "Why?"} for end in (b"\x00", b"\xff")])
    assert work(result) == (2, 2, 2, 2, 0)
    assert differ(result.first_logits(0), result.first_logits(1))


@pytest.mark.parametrize(
    "change",
    [
        {"processor": {"do_image_splitting": False}},
        {"processor": {"image_mean": [0.1, 0.2, 0.3]}},
        {"precision": "bfloat16"},
    ],
)
def test_other_settings_miss_the_store(jobs, change):
    first, second = jobs.run(questions()), jobs.run(questions(), **change)
    assert work(second) == (9, 3, 3, 3, 0)
    assert not torch.equal(first.first_logits(0), second.first_logits(0))


def test_weights_count_by_content_not_by_place(jobs, tmp_path):
    first = jobs.run(questions())
    copy = shutil.copytree(jobs.model, tmp_path / "copy")
    assert work(jobs.run(questions(), model=copy)) == (9, 3, 0, 0, 3)
    before = (copy / "model.safetensors").stat()
    tiny.smolvlm(copy, seed=1)
    os.utime(copy / "model.safetensors", ns=(before.st_atime_ns, before.st_mtime_ns))
    retrained = jobs.run(questions(), model=copy)
    assert work(retrained) == (9, 3, 3, 3, 0)
    assert differ(first.first_logits(0), retrained.first_logits(0))


def test_fields_are_framed():
    assert len({hash_fields("ab", "c"), hash_fields("a", "bc"), hash_fields("abc")}) == 3
