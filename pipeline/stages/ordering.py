"""Orders the requests so that those which share media or a prefix are neighbours."""

import struct
import threading
from collections import Counter, deque
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import msgpack
from blake3 import blake3

from mmbatch.models.inputs.message import Message
from mmbatch.pipeline.keys import HASH_BYTES, Digest
from mmbatch.pipeline.request import EXAMPLES, HashedItem, Item, Request, RequestHash
from mmbatch.pipeline.scratch import execute_for_rows, scratch_database
from mmbatch.pipeline.stages.item_order import WINDOW_DIGITS, ItemOrder

PARCEL_REQUESTS = 256
PARCEL_BYTES = 64 << 20
READ_BYTES = 16 << 20
MOST_NEXT = 8192  # requests in memory


class Unhashed(NamedTuple):
    """A request as the scan of a split gives it. Its hash may depend on earlier splits."""

    key_before: bytes  # its sort key up to its first item
    key_after: bytes
    body: bytes
    places: bytes  # where its contents lie, packed
    size: int  # of those contents
    marks: bytes  # of their digests, from `item_order.marks_of`
    is_streamed: bool  # whether they are best read in the input's order
    cells: tuple[int, ...]  # tells which of its items the row's other tasks have too
    excerpts: bytes = b""  # for each item that is one, its content's mark and its own
    blanks: tuple[tuple[int, int, str], ...] = ()  # message, part and name, for other answers


class Whereabouts(NamedTuple):
    split: int
    places: bytes


class _Queued(NamedTuple):
    request: Request
    items: list[Item]
    size: int


class RequestQueue:
    """The scan fills it while any number of threads take parcels. It lies on disk.

    Requests leave window by window. Within one, the queue sweeps through the sort keys and then
    starts again, so that neighbours stay together although more keep coming.
    """

    def __init__(self, open_splits: Counter[int] | None = None) -> None:
        """`open_splits` counts each split's requests that are not done. Queues may share it."""
        self._lock = threading.Lock()
        self._database = scratch_database(
            "CREATE TABLE requests (key BLOB PRIMARY KEY, record BLOB) WITHOUT ROWID"
        )
        self._order = ItemOrder()
        self._on_disk = 0
        self._largest_record = 1
        self._last_key = b""
        self._next: deque[_Queued] = deque()
        self._unanswered: dict[RequestHash, Whereabouts] = {}  # of those that have left the disk
        self._open_splits = Counter() if open_splits is None else open_splits

    @property
    def has_more(self) -> bool:
        with self._lock:
            return self.waiting > 0

    @property
    def waiting(self) -> int:
        return self._on_disk + len(self._next)

    @property
    def content_count(self) -> int:
        """The distinct contents of all requests so far. One that is cut counts by its excerpts."""
        return self._order.count

    @property
    def next_items(self) -> list[Item]:
        """Those of the next request, which stays in the queue."""
        with self._lock:
            return self._next[0].items if self._read_ahead() else []

    def add(self, split: int, requests: Sequence[tuple[RequestHash, bytes, Unhashed]]) -> None:
        """Each comes with its hash and its seed, and only once in a run."""
        with self._lock:
            spots = self._order.spots_of([unhashed for _, _, unhashed in requests])
            rows = []
            for (request_hash, seed, one), spot in zip(requests, spots, strict=True):
                window, rank = spot[:WINDOW_DIGITS], spot[WINDOW_DIGITS:]
                key = window + one.key_before + rank + one.key_after + request_hash
                record = msgpack.packb((key, rank, seed, one.body, one.size, split, one.places))
                self._largest_record = max(self._largest_record, len(record))
                rows.append((key, record))
            execute_for_rows(self._database, "INSERT INTO requests {rows}", rows)
            self._on_disk += len(rows)
            self._open_splits[split] += len(rows)

    def add_next(self, split: int, requests: Sequence[tuple[RequestHash, bytes, Unhashed]]) -> None:
        """Like `add`, for requests whose prefixes the engine has just computed."""
        if len(self._next) > MOST_NEXT:
            self.add(split, requests)
            return
        with self._lock:
            self._order.spots_of([unhashed for _, _, unhashed in requests])  # which counts them
            for request_hash, seed, one in reversed(requests):
                request = Request.from_body(request_hash, seed, one.body)
                self._next.appendleft(_Queued(request, request.distinct_items(), one.size))
                self._unanswered[request_hash] = Whereabouts(split, one.places)
            self._open_splits[split] += len(requests)

    def add_repeats(self, requests: Sequence[Unhashed]) -> None:
        """Requests that were added before. Their files may be other copies of the contents."""
        with self._lock:
            self._order.add_copies(requests)

    def next_parcel(self, most_items: int, enough_requests: int = PARCEL_REQUESTS) -> list[Request]:
        """The next requests in order. A parcel ends where a new item begins, if it can."""
        with self._lock:
            parcel: list[Request] = []
            items: set[Item] = set()
            contents: set[Digest] = set()
            size = 0
            most_requests = max(enough_requests, PARCEL_REQUESTS)
            while len(parcel) < most_requests and (self._next or self._read_ahead()):
                first = self._next[0]
                is_new = not items.issuperset(first.items)
                if is_new and not contents.issuperset(item.digest for item in first.items):
                    size += first.size
                    contents.update(item.digest for item in first.items)
                if parcel and is_new and (len(items) >= most_items or size > PARCEL_BYTES):
                    break
                if len(parcel) >= enough_requests and (is_new or not items):
                    break
                parcel.append(self._next.popleft().request)
                items.update(first.items)
            return parcel

    def sample_next(self, count: int) -> list[RequestHash]:
        """Lets about this many requests from all over the queue come first."""
        with self._lock:
            share = count / max(self.waiting, count + 1)
            bound = int(share * 2**32).to_bytes(4)
            self._take(f"substr(key, -{HASH_BYTES}) < ?", bound, most=2 * count)
            chosen = [queued for queued in self._next if queued.request.hash < bound]
            others = [queued for queued in self._next if queued.request.hash >= bound]
            self._next = deque(chosen + others)
            return [queued.request.hash for queued in chosen]

    def whereabouts(self, request: RequestHash) -> Whereabouts:
        """Of a request that has been taken, and is not yet done."""
        return self._unanswered[request]

    def copies(self, digest: Digest) -> list[bytes]:
        """The packed places of other rows whose files have this content."""
        with self._lock:
            return self._order.copies(digest)

    def done(self, requests: Iterable[RequestHash]) -> list[int]:
        """Returns the splits whose contents are no longer needed."""
        with self._lock:
            splits = Counter(self._unanswered.pop(request).split for request in requests)
            self._open_splits.subtract(splits)
            finished = [split for split in splits if not self._open_splits[split]]
            for split in finished:
                del self._open_splits[split]
            return finished

    def close(self) -> None:
        with self._lock:
            self._database.close()
            self._order.close()

    def _read_ahead(self) -> bool:
        while not self._next and self._on_disk:
            (lowest,) = self._database.execute("SELECT min(key) FROM requests").fetchone()
            window = lowest[:WINDOW_DIGITS]
            start = self._last_key if self._last_key.startswith(window) else b""
            end = (int.from_bytes(window) + 1).to_bytes(WINDOW_DIGITS)
            self._last_key, rank = self._take("key > ? AND key < ?", start, end)
            self._order.note_taken(rank)
        return bool(self._next)

    def _take(
        self, condition: str, *values: bytes, most: int = PARCEL_REQUESTS
    ) -> tuple[bytes, bytes]:
        """Moves the first of these requests to `_next`. Returns their highest key and rank."""
        most = min(most, max(1, READ_BYTES // self._largest_record))
        # As one value: after each row of a result, this thread would wait for all others.
        query = f"""
            SELECT CAST(group_concat(record, '') AS BLOB)
            FROM (SELECT record FROM requests WHERE {condition} ORDER BY key LIMIT {most})
        """
        (joined,) = self._database.execute(query, values).fetchone()
        key = highest_rank = b""
        for key, rank, seed, body, size, split, places in sorted(_records_in(joined or b"")):
            request = Request.from_body(RequestHash(key[-HASH_BYTES:]), seed, body)
            self._next.append(_Queued(request, request.distinct_items(), size))
            self._unanswered[request.hash] = Whereabouts(split, places)
            self._on_disk -= 1
            highest_rank = max(highest_rank, rank)
        deletion = f"DELETE FROM requests WHERE key <= ? AND {condition}"
        self._database.execute(deletion, (key, *values))
        return key, highest_rank


def _records_in(joined: bytes) -> list[Any]:
    unpacker = msgpack.Unpacker(use_list=False, max_buffer_size=len(joined))
    unpacker.feed(joined)
    return list(unpacker)


def sort_key(messages: list[Message[HashedItem]]) -> tuple[bytes, bytes]:
    """Short hashes of the prompt's pieces: those before its first item, and those after it.

    A poor key costs speed, never correctness.
    """
    before = bytearray()
    after = bytearray()
    key = before
    for message in messages:
        for part in message.parts:
            if isinstance(part, str):
                # Ever longer starts of the text, so that texts which begin alike sort together.
                text, length = part.encode(), 16
                while length < len(text):
                    key += blake3(text[:length]).digest(2)
                    length *= 2
                key += blake3(text).digest(4)
            elif key is before and part.column != EXAMPLES:
                key = after
                view = part.item.view
                if view and view.is_excerpt:  # a file's excerpts come in their order
                    key += struct.pack(">Id", view.page, view.start or 0.0)
            else:
                key += part.item.digest[:8]
    return bytes(before), bytes(after)
