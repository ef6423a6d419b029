"""Takes a split's steps as far as the answers of earlier runs go. It runs in the scan's threads."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from mmbatch.jobs.output.ledger import Ledger
from mmbatch.jobs.scan.request_hashes import SKIPPED_ROW, Hashes, RequestHasher
from mmbatch.jobs.spec.steps import Step, in_order
from mmbatch.pipeline.keys import canonical, hash_fields
from mmbatch.pipeline.request import SKIPPED, Answer, RequestHash


@dataclass
class Resolution:
    """Slots go by their positions."""

    lacking: list[int] = field(default_factory=list)  # that earlier runs have not answered
    skipped: set[int] = field(default_factory=set)
    deferred: set[int] = field(default_factory=set)  # lacking ones that wait for other answers
    texts: dict[int, dict[str, str]] = field(default_factory=dict)  # for the others' blanks


def with_texts(row_hash: bytes, texts: Mapping[str, str]) -> bytes:
    """So a step is answered again only if its own prompt changes. It also serves for a seed."""
    return hash_fields(row_hash, canonical(texts)) if texts and row_hash else row_hash


class Resolver:
    def __init__(
        self, steps: Sequence[Step], hasher: RequestHasher, ledger: Ledger, gets_answers: bool
    ) -> None:
        """Unless the run `gets_answers`, a step that would wait for one is taken to be asked."""
        self._steps = steps
        self._order = in_order(steps)
        self._needed = {task for step in steps for task in step.needs}
        self._hasher = hasher
        self._ledger = ledger
        self._gets_answers = gets_answers

    def resolve(self, hashes: Hashes, failed: Sequence[int]) -> Resolution:
        """Changes `hashes` to those of the filled prompts. `failed` slots stay as they are."""
        result = Resolution()
        if SKIPPED_ROW in hashes.row_hashes:
            result.skipped = {at for at, one in enumerate(hashes.row_hashes) if one == SKIPPED_ROW}
        if not self._needed:
            lacking = self._ledger.lacking(hashes.requests, hashes.row_hashes)
            result.lacking = [at for at in lacking if at not in result.skipped]
            return result
        answers = dict.fromkeys(result.skipped, SKIPPED)
        unread = set(failed)
        for task in self._order:
            positions = range(task, len(hashes.requests), len(self._steps))
            for position in positions if self._steps[task].needs else ():
                if position not in result.skipped and position not in unread:
                    self._decide(task, position, hashes, answers, result)
            self._look_up(task, positions, hashes, answers, result)
        result.lacking.sort()
        return result

    def _decide(
        self,
        task: int,
        position: int,
        hashes: Hashes,
        answers: dict[int, Answer],
        result: Resolution,
    ) -> None:
        step = self._steps[task]
        first = position - task
        known = {one: answers[first + one] for one in step.needs if first + one in answers}
        decision = step.decide(known) if len(known) == len(step.needs) else None
        if isinstance(decision, dict):
            result.texts[position] = decision
            hashes.row_hashes[position] = with_texts(hashes.row_hashes[position], decision)
            hashes.seeds[position] = with_texts(hashes.seeds.get(position, b""), decision)
        elif decision == SKIPPED:
            result.skipped.add(position)
            answers[position] = SKIPPED
            hashes.row_hashes[position] = SKIPPED_ROW
        elif self._gets_answers:
            result.deferred.add(position)
            hashes.requests[position] = RequestHash(
                hash_fields(hashes.requests[position], "deferred")
            )
            return
        elif step.fills:
            before = [hashes.requests[first + one] for one in step.needs]
            hashes.row_hashes[position] = hash_fields(hashes.row_hashes[position], *before)
        hashes.requests[position] = self._hasher.request_of(task, hashes.row_hashes[position])

    def _look_up(
        self,
        task: int,
        positions: range,
        hashes: Hashes,
        answers: dict[int, Answer],
        result: Resolution,
    ) -> None:
        result.lacking += [at for at in positions if at in result.deferred]
        asked = [at for at in positions if at not in result.skipped and at not in result.deferred]
        requests = [hashes.requests[at] for at in asked]
        row_hashes = [hashes.row_hashes[at] for at in asked]
        ids = dict(
            zip(asked, self._ledger.earlier.find(requests, row_hashes, task).answers, strict=True)
        )
        result.lacking += [at for at in asked if not ids[at]]
        if task in self._needed:
            found = self._ledger.earlier.get(filter(None, ids.values()))
            answers |= {at: found[one] for at, one in ids.items() if one}
