import itertools
import random

from mmbatch.models.inputs.message import Message
from mmbatch.pipeline.keys import digest_of, hash_fields
from mmbatch.pipeline.request import HashedItem, Item, packed_body
from mmbatch.pipeline.stages import item_order
from mmbatch.pipeline.stages.item_order import marks_of
from mmbatch.pipeline.stages.ordering import RequestQueue, Unhashed, sort_key


def add(queue, prompts, split=0, is_streamed=False):
    """A prompt's parts are text or an image's bytes."""
    requests = []
    for parts in prompts:
        images = [part for part in parts if isinstance(part, bytes)]
        content = [
            p if isinstance(p, str) else HashedItem(Item("image", digest_of(p)), "c") for p in parts
        ]
        messages = [Message("user", content)]
        body = packed_body(messages, 0, "")
        marks = marks_of(map(digest_of, images))
        size = sum(map(len, images))
        unhashed = Unhashed(*sort_key(messages), body, b"\0", size, marks, is_streamed, ())
        requests.append((hash_fields(*parts), b"", unhashed))
    queue.add(split, requests)
    return queue


def queued(prompts):
    return add(RequestQueue(), random.Random(0).sample(prompts, len(prompts)))


def parcels(queue, most_items):
    return list(iter(lambda: queue.next_parcel(most_items), []))


def order_of(queue, prompts):
    by_hash = {hash_fields(*parts): parts for parts in prompts}
    return [by_hash[request.hash] for parcel in parcels(queue, 8) for request in parcel]


def test_parcels_end_where_a_new_item_begins():
    queue = queued([[b"%d" % image, f"question {n}"] for image in range(9) for n in range(7)])
    found = parcels(queue, 2)
    assert [len(parcel) for parcel in found] == [14, 14, 14, 14, 7]
    assert [len({r.media()[0].item for r in parcel}) for parcel in found] == [2, 2, 2, 2, 1]


def test_a_parcel_with_enough_requests_still_keeps_an_items_rows_together():
    texts = queued([[f"question {n}"] for n in range(9)])
    assert len(texts.next_parcel(8, enough_requests=4)) == 4
    photos = queued([[b"%d" % image, f"question {n}"] for image in range(9) for n in range(3)])
    assert len(photos.next_parcel(8, enough_requests=4)) == 6


def test_texts_that_begin_alike_are_neighbours():
    documents = [f"Read this document, and answer. Number {n}. " + "words " * 60 for n in range(8)]
    queue = queued([[f"{document} Question {n}?"] for document in documents for n in range(5)])
    order = [
        request.messages[0].parts[0][:50] for parcel in parcels(queue, 1) for request in parcel
    ]
    assert len(list(itertools.groupby(order))) == 8


def test_items_keep_the_inputs_order_and_rows_of_later_splits_join_them(monkeypatch):
    monkeypatch.setattr(item_order, "WINDOW_BYTES", 4)
    splits = [[[b"%d" % image, question] for image in range(9)] for question in "ab"]
    queue = RequestQueue()
    for number, prompts in enumerate(splits):
        add(queue, prompts, number, is_streamed=True)
    images = [int(image) for image, _ in order_of(queue, splits[0] + splits[1])]
    assert images == sorted([*range(9)] * 2)
    assert queue.content_count == 9


def test_cells_are_ordered_only_within_a_window_and_files_within_the_whole_input(monkeypatch):
    monkeypatch.setattr(item_order, "WINDOW_BYTES", 8)
    prompts = [["ab"[image % 2], b"%02d" % image] for image in range(12)]

    def stretches(is_streamed):
        order = order_of(add(RequestQueue(), prompts, is_streamed=is_streamed), prompts)
        return len(list(itertools.groupby(text for text, _ in order)))

    assert (stretches(is_streamed=False), stretches(is_streamed=True)) == (2, 6)


def test_each_request_leaves_once_however_adding_taking_and_sampling_mix():
    chance = random.Random(0)
    queue = RequestQueue()
    added = []
    taken = []
    finished = []
    for split in range(30):
        prompts = [
            chance.sample([b"%d" % chance.randrange(300), f"row {split} {n}"], 2) for n in range(90)
        ]
        add(queue, prompts, split, is_streamed=chance.random() < 0.5)
        added += [hash_fields(*parts) for parts in prompts]
        sample = queue.sample_next(5) if split % 7 == 0 else []
        parcel = [request.hash for request in queue.next_parcel(chance.randrange(20, 60))]
        assert parcel[: len(sample)] == sample
        taken += parcel
        finished += queue.done(parcel)
    rest = [request.hash for parcel in parcels(queue, 64) for request in parcel]
    assert sorted(taken + rest) == sorted(added)
    assert sorted(finished + queue.done(rest)) == list(range(30))
    assert not queue.has_more
