"""Answers one task's requests cheaply where that is sure enough, and in full elsewhere."""

import json
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import msgpack

from mmbatch.jobs.output.answer_table import HASH_AT_KEY
from mmbatch.jobs.output.ledger import Ledger
from mmbatch.jobs.run.steps.queues import NewRequest, Queues
from mmbatch.jobs.run.steps.threshold import Calibration, Trial
from mmbatch.pipeline.request import Answer, RequestHash, packed_details
from mmbatch.pipeline.scratch import execute_for_rows, scratch_database
from mmbatch.pipeline.stages.ordering import Unhashed

CHEAP = 1
FULL = 2
ROWS_AT_ONCE = 4096
Answers = dict[RequestHash, Answer]


class Stage(NamedTuple):
    model: int
    token_cost: float


class _Row(NamedTuple):
    request: RequestHash
    split: int
    seed: bytes
    unhashed: Unhashed


@dataclass
class _Sample:
    """Its rows get their answers only when all are in, so a kill leaves the same sample to draw."""

    rows: dict[RequestHash, _Row]
    answers: Answers  # by the hashes of the stages


def of_stage(request: RequestHash, stage: int) -> RequestHash:
    """The hash under which a stage is asked. Given that one, it is the request's again."""
    return RequestHash(bytes([request[0] ^ stage]) + request[1:])


class Cascade:
    """New rows are held until `advance`, which draws their sample from all of them."""

    def __init__(
        self,
        stages: Mapping[int, Stage],
        calibration: Calibration,
        save_calibration: Callable[[], None],
        queues: Queues,
        ledger: Ledger,
    ) -> None:
        self._stages = stages
        self._calibration = calibration
        self._save_calibration = save_calibration
        self._queues = queues
        self._ledger = ledger
        self._database = scratch_database(
            """
            -- Those without an answer, in the input's order. Held ones have not been asked.
            CREATE TABLE rows (request BLOB UNIQUE, record BLOB, was_asked, is_held);
            CREATE INDEX held ON rows (is_held)
            """
        )
        self._sample: _Sample | None = None
        self._held = 0
        self._covered = calibration.rows_covered  # by a run that did not finish
        self._counts: Counter[str] = Counter()
        self.discarded_tokens = 0  # of the prompts whose answers no row has

    @property
    def can_advance(self) -> bool:
        return self._held > 0 and not self._sample

    def add(self, split: int, requests: Sequence[NewRequest]) -> None:
        saved = self._saved(CHEAP, [request for request, _, _ in requests])
        rows = [
            (request, msgpack.packb((request, split, seed, unhashed)), request in saved, True)
            for request, seed, unhashed in requests
        ]
        execute_for_rows(self._database, "INSERT INTO rows {rows}", rows)
        self._queues.hold(split, len(rows))
        self._held += len(rows)

    def advance(self) -> Answers:
        """Asks a sample of the held rows both ways; or all cheaply, if the last sample holds."""
        if self._calibration.is_settled and self._held <= self._covered:
            self._covered -= self._held
            return self._ask_held()
        self._covered = 0
        # Rows that a killed run had found unsure are no random draw.
        source = "rows WHERE is_held" + " AND NOT was_asked" * self._calibration.is_settled
        (count,) = self._database.execute(f"SELECT count(*) FROM {source}").fetchone()
        size = self._calibration.sample_size(count)
        rows = self._take(f"{source} ORDER BY request LIMIT {size}")  # a hash is a random lot
        self._sample = _Sample({row.request: row for row in rows}, {})
        for stage in (FULL, CHEAP):
            saved = self._saved(stage, list(self._sample.rows))
            self._sample.answers |= {of_stage(one, stage): saved[one] for one in saved}
            self._ask(stage, [row for row in rows if row.request not in saved])
        return self._end_sample_if_whole()

    def take_answers(self, answers: Answers) -> Answers:
        """Removes those of its stages from `answers`. Returns those that are now final."""
        final: Answers = {}
        for stage in (CHEAP, FULL):
            rows = self._read(of_stage(request, stage) for request in answers)
            own = {row.request: answers.pop(of_stage(row.request, stage)) for row in rows}
            if self._sample:
                sampled = {
                    of_stage(one, stage): own[one] for one in own if one in self._sample.rows
                }
                self._sample.answers |= sampled
                self._ledger.save(sampled)
                rows = [row for row in rows if row.request not in self._sample.rows]
            if stage == CHEAP:
                final |= self._accept_or_escalate(rows, own)
            else:
                final |= self._finish(rows, own, "full")
        return final | self._end_sample_if_whole()

    def end_run(self) -> None:
        """Every row has its answer."""
        if self._calibration.rows_covered:
            self._calibration.rows_covered = 0
            self._save_calibration()

    def report(self) -> dict[str, Any]:
        calibration = self._calibration
        return {
            "threshold": calibration.threshold,
            **{name: self._counts[name] for name in ("sampled", "escalated", "cheap", "full")},
            "agreement": calibration.agreement,
            "cost": calibration.cost,
            "rows_lacking": calibration.rows_lacking,
        }

    def close(self) -> None:
        self._database.close()

    def _end_sample_if_whole(self) -> Answers:
        sample = self._sample
        if not sample or len(sample.answers) < 2 * len(sample.rows):
            return {}
        self._sample = None
        cheap, full = (
            {request: sample.answers[of_stage(request, stage)] for request in sample.rows}
            for stage in (CHEAP, FULL)
        )
        calibration = self._calibration
        calibration.add([self._trial(cheap[one], full[one]) for one in full if not full[one].error])
        calibration.rows_covered = self._held + len(full) if calibration.is_settled else 0
        self._save_calibration()
        self._counts["sampled"] += len(full)
        self.discarded_tokens += sum(answer.prompt_tokens for answer in cheap.values())
        final = self._finish(list(sample.rows.values()), full, "full")
        return final | self._ask_held() if calibration.is_settled else final

    def _trial(self, cheap: Answer, full: Answer) -> Trial:
        return Trial(
            _confidence(cheap),
            cheap.response == full.response,
            max(cheap.prompt_tokens + cheap.output_tokens, 1) * self._stages[CHEAP].token_cost,
            max(full.prompt_tokens + full.output_tokens, 1) * self._stages[FULL].token_cost,
        )

    def _ask_held(self) -> Answers:
        final: Answers = {}
        while rows := self._take(f"rows WHERE is_held ORDER BY rowid LIMIT {ROWS_AT_ONCE}"):
            in_full = self._saved(FULL, [row.request for row in rows])
            final |= self._finish([row for row in rows if row.request in in_full], in_full, "full")
            rows = [row for row in rows if row.request not in in_full]
            if self._calibration.threshold is None:
                self._ask(FULL, rows)
                continue
            saved = self._saved(CHEAP, [row.request for row in rows])
            self._ask(CHEAP, [row for row in rows if row.request not in saved])
            final |= self._accept_or_escalate([row for row in rows if row.request in saved], saved)
        return final

    def _accept_or_escalate(self, rows: list[_Row], cheap: Answers) -> Answers:
        sure = []
        unsure = []
        for row in rows:
            if self._calibration.accepts(_confidence(cheap[row.request])):
                sure.append(row)
            else:
                unsure.append(row)
        self._ledger.save({of_stage(row.request, CHEAP): cheap[row.request] for row in unsure})
        self._ask(FULL, unsure)
        self._counts["escalated"] += len(unsure)
        self.discarded_tokens += sum(cheap[row.request].prompt_tokens for row in unsure)
        return self._finish(sure, cheap, "cheap")

    def _finish(self, rows: list[_Row], answers: Answers, stage: str) -> Answers:
        final = {row.request: _with_stage(answers[row.request], stage) for row in rows}
        execute_for_rows(
            self._database, "DELETE FROM rows WHERE request IN ({rows})", _listed(final)
        )
        self._queues.let_go(row.split for row in rows)
        self._counts[stage] += len(rows)
        return final

    def _ask(self, stage: int, rows: list[_Row]) -> None:
        by_split = defaultdict(list)
        for row in rows:
            by_split[row.split].append((of_stage(row.request, stage), row.seed, row.unhashed))
        for split in sorted(by_split):
            self._queues.add(self._stages[stage].model, split, by_split[split])

    def _saved(self, stage: int, requests: list[RequestHash]) -> Answers:
        """By an earlier run that did not finish."""
        found = self._ledger.earlier.answers_to([of_stage(one, stage) for one in requests])
        return {of_stage(one, stage): answer for one, answer in found.items()}

    def _take(self, source: str) -> list[_Row]:
        """They are no longer held."""
        rows = list(map(_row_of, self._database.execute(f"SELECT record FROM {source}")))
        statement = "UPDATE rows SET is_held = 0 WHERE request IN ({rows})"
        execute_for_rows(self._database, statement, _listed(row.request for row in rows))
        self._held -= len(rows)
        return rows

    def _read(self, requests: Iterable[RequestHash]) -> list[_Row]:
        """Those that are this cascade's."""
        listed = list(requests)
        query = f"SELECT record FROM json_each(?1) CROSS JOIN rows ON request = {HASH_AT_KEY}"
        values = (json.dumps([0] * len(listed)), b"".join(listed))
        return list(map(_row_of, self._database.execute(query, values)))


def _listed(requests: Iterable[RequestHash]) -> list[tuple[RequestHash]]:
    return [(request,) for request in requests]


def _row_of(selected: tuple[bytes]) -> _Row:
    request, split, seed, unhashed = msgpack.unpackb(selected[0], use_list=False)
    return _Row(request, split, seed, Unhashed(*unhashed))


def _confidence(answer: Answer) -> float:
    return float(max(answer.unpacked_details().get("scores") or [0.0]))


def _with_stage(answer: Answer, stage: str) -> Answer:
    if answer.error:
        return answer
    return answer._replace(details=packed_details(**answer.unpacked_details(), stage=stage))
