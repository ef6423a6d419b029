"""Holds the slots that need other answers of their row, and resolves them as those come."""

import json
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import msgpack

from mmbatch.jobs.output.ledger import Intake, Ledger
from mmbatch.jobs.run.steps.queues import NewRequest
from mmbatch.jobs.run.steps.resolving import with_texts
from mmbatch.jobs.scan.request_hashes import SKIPPED_ROW, RequestHasher
from mmbatch.jobs.spec.steps import Step
from mmbatch.models.inputs.message import Message
from mmbatch.pipeline.request import Answer, HashedItem, Request, RequestHash, packed_body
from mmbatch.pipeline.scratch import execute_for_rows, scratch_database
from mmbatch.pipeline.stages.ordering import Unhashed, sort_key

EMPTY_PROMPT = Answer.failed("step", "the prompt is empty, because the answers in it are")


class DeferredSlot(NamedTuple):
    """As the scan has left it."""

    slot: int
    split: int
    stand_in: RequestHash
    row_hash: bytes
    seed: bytes
    unhashed: Unhashed


class Resolved(NamedTuple):
    """Some slots of one task."""

    task: int
    intake: Intake
    new: dict[int, list[NewRequest]]  # by split
    splits: list[int]  # of each slot
    skipped: int


class Deferred:
    """They lie on disk."""

    def __init__(self, steps: Sequence[Step], hasher: RequestHasher, ledger: Ledger) -> None:
        self._steps = steps
        self._hasher = hasher
        self._ledger = ledger
        self._database = scratch_database("CREATE TABLE slots (slot INTEGER PRIMARY KEY, record)")
        self._count = 0

    def add(self, slots: Sequence[DeferredSlot]) -> None:
        rows = [(one.slot, msgpack.packb(one)) for one in slots]
        execute_for_rows(self._database, "INSERT INTO slots {rows}", rows)
        self._count += len(rows)

    def resolve(self) -> Iterator[Resolved]:
        """All that can be, also those that the skipped and reused ones among them set free."""
        tasks = len(self._steps)
        while self._count and (rows := self._ledger.take_advanced()):
            waiting = self._read(self._ledger.slots_of(rows))
            needs = {
                one.slot: {
                    task: one.slot // tasks * tasks + task
                    for task in self._steps[one.slot % tasks].needs
                }
                for one in waiting
            }
            answers = self._ledger.answers_in(
                slot for one in needs.values() for slot in one.values()
            )
            by_task = defaultdict(list)
            for one in waiting:
                if all(slot in answers for slot in needs[one.slot].values()):
                    own = {task: answers[slot] for task, slot in needs[one.slot].items()}
                    by_task[one.slot % tasks].append((one, own))
            for task, ready in by_task.items():
                yield self._resolve(task, ready)

    def close(self) -> None:
        self._database.close()

    def _read(self, slots: list[int]) -> list[DeferredSlot]:
        query = "SELECT record FROM json_each(?) CROSS JOIN slots ON slot = value"
        found = []
        for (record,) in self._database.execute(query, (json.dumps(slots),)).fetchall():
            one = DeferredSlot(*msgpack.unpackb(record, use_list=False))
            found.append(one._replace(unhashed=Unhashed(*one.unhashed)))
        return found

    def _resolve(self, task: int, ready: list[tuple[DeferredSlot, dict[int, Answer]]]) -> Resolved:
        row_hashes = []
        requests = []
        unasked = {}
        asked = {}
        for position, (one, answers) in enumerate(ready):
            decision = self._steps[task].decide(answers)
            row_hash, request = one.row_hash, one.stand_in
            if isinstance(decision, Answer):
                unasked[position] = decision
                if decision.is_skipped:
                    row_hash, request = SKIPPED_ROW, self._hasher.request_of(task, SKIPPED_ROW)
            else:
                row_hash = with_texts(row_hash, decision)
                request = self._hasher.request_of(task, row_hash)
                unhashed = filled(one.unhashed, decision)
                if unhashed:
                    asked[position] = (request, with_texts(one.seed, decision), unhashed)
                else:
                    unasked[position] = EMPTY_PROMPT
            row_hashes.append(row_hash)
            requests.append(request)
        slots = [one.slot for one, _ in ready]
        statement = "DELETE FROM slots WHERE slot IN (SELECT value FROM json_each(?))"
        self._count -= self._database.execute(statement, (json.dumps(slots),)).rowcount
        intake = self._ledger.resolve(task, slots, requests, row_hashes, unasked)
        splits = [one.split for one, _ in ready]
        new = defaultdict(list)
        for position in intake.new:
            new[splits[position]].append(asked[position])
        return Resolved(task, intake, new, splits, sum(one.is_skipped for one in unasked.values()))


def filled(unhashed: Unhashed, texts: Mapping[str, str]) -> Unhashed | None:
    """With these texts in its blanks, as if cells had held them. None if the prompt is empty."""
    if not (unhashed.blanks and texts):
        return unhashed
    request = Request.from_body(RequestHash(b""), b"", unhashed.body)
    for message, part, name in unhashed.blanks:
        request.messages[message].parts[part] = texts[name]
    messages = [Message(role, _joined(parts)) for role, parts in request.messages]
    if not messages[-1].parts:
        return None
    messages = [message for message in messages if message.parts or message.role != "system"]
    key_before, key_after = sort_key(messages)
    body = packed_body(messages, request.task, request.options)
    return unhashed._replace(key_before=key_before, key_after=key_after, body=body, blanks=())


def _joined(parts: Sequence[str | HashedItem]) -> list[str | HashedItem]:
    joined: list[str | HashedItem] = []
    for part in parts:
        if isinstance(part, str) and joined and isinstance(joined[-1], str):
            joined[-1] += part
        elif part:
            joined.append(part)
    return joined
