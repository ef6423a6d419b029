"""Sends calls, and deals with what goes wrong. All of it runs on one event loop."""

import asyncio
import logging
import time
from contextlib import suppress

from mmbatch.models.errors import JobError, RunError, cause_of
from mmbatch.pipeline.protocol import Generated, Server
from mmbatch.pipeline.request import Answer
from mmbatch.pipeline.server.calls import Call, prefix_of
from mmbatch.pipeline.server.client import Client, Denied, Rejected, TimedOut, Unavailable
from mmbatch.pipeline.server.credentials import Secrets
from mmbatch.pipeline.server.routing import Endpoint, Router, Ticket

START_SECONDS = 10.0  # a server that is not there at the start is mostly a wrong URL
SLICE_SECONDS = 0.25
FAILURES_BEFORE_PROBES = 3
MOST_STRIKES = 3
MOST_OPEN_CALLS = 20_000
MOST_OPEN_BYTES = 1 << 30
SECONDS_BETWEEN_WARNINGS = 30.0
logger = logging.getLogger("mmbatch")


class Traffic:
    """An outage fails no row: only one that the server fails while it answers others."""

    def __init__(self, server: Server, secrets: Secrets) -> None:
        self._settings = server.settings
        self._clients = [Client(url, server, secrets) for url in server.settings.url]
        self._tasks: set[asyncio.Task[None]] = set()
        self._changed = asyncio.Event()
        self._next_warnings: dict[Client, float] = {}
        self._router = Router[Call](len(self._clients), self._settings.connections)
        self._open: set[Call] = set()
        self._done = Generated()
        self._ending: RunError | None = None

    async def check(self) -> None:
        """Before the output is touched: refuses a wrong key, and waits for one URL to be there."""
        patience = min(START_SECONDS, self._settings.outage_seconds)
        deadline = time.monotonic() + patience
        while True:
            faults = await asyncio.gather(*map(self._fault_at_start, self._clients))
            if not all(faults):
                return
            if time.monotonic() >= deadline:
                raise RunError(f"No server answers at {'; '.join(faults)}.")
            await asyncio.sleep(SLICE_SECONDS)

    async def exchange(self, calls: list[Call], *, drain: bool) -> Generated:
        """Takes calls, waits a moment unless it wants more, and gives the answers so far."""
        for call in calls:
            self._open.add(call)
            self._router.add(call, prefix_of(call.request))
        self._send_more()
        with suppress(TimeoutError):
            async with asyncio.timeout(SLICE_SECONDS):
                while self._is_busy(drain) and not self._ending:
                    self._changed.clear()
                    await self._changed.wait()
        if self._ending and not self._done.answers:  # what was paid for is passed on first
            raise self._ending
        done, self._done = self._done, Generated()
        done.busy = self._is_busy(drain) or bool(self._ending)
        return done

    async def reset(self) -> None:
        """Drops every call."""
        self._router = Router[Call](len(self._clients), self._settings.connections)
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        self._open.clear()
        self._done = Generated()

    async def close(self) -> None:
        await self.reset()
        for client in self._clients:
            await client.close()

    async def _fault_at_start(self, client: Client) -> str:
        try:
            await client.check()
        except Denied as denial:
            raise JobError(_explain(denial, client)) from None
        except Unavailable as fault:
            return f"{client.name} ({fault})"
        return ""

    def _is_busy(self, drain: bool) -> bool:
        if drain:
            return bool(self._open)
        if self._router.is_stocked or len(self._open) >= MOST_OPEN_CALLS:
            return True
        return self._open_bytes() >= MOST_OPEN_BYTES

    def _open_bytes(self) -> int:
        held = {item: uploads for call in self._open for item, uploads in call.uploads.items()}
        return sum(len(upload.data) for uploads in held.values() for upload in uploads)

    def _send_more(self) -> None:
        while not self._ending:
            ready = self._router.next_to_send(time.monotonic())
            if ready is None:
                break
            task = asyncio.create_task(self._send(*ready))
            self._tasks.add(task)
            task.add_done_callback(self._tasks.discard)
        self._changed.set()

    async def _send(self, endpoint: Endpoint[Call], ticket: Ticket[Call]) -> None:
        client = self._clients[endpoint.number]
        call = ticket.call
        sent = time.monotonic()
        try:
            answer = await self._answer(endpoint, call)
        except Unavailable as fault:
            self._back_off(endpoint, fault, sent)
            self._router.give_back(endpoint, ticket)
        except Denied as denial:
            self._ending = self._ending or RunError(_explain(denial, client))
        else:
            self._router.answered(endpoint)
            self._open.remove(call)
            self._done.answers[call.request.hash] = answer
            self._done.prefill_tokens += call.prefill_tokens
        endpoint.in_flight -= 1
        self._send_more()

    async def _answer(self, endpoint: Endpoint[Call], call: Call) -> Answer:
        """Raises only for what is not the row's fault."""
        client = self._clients[endpoint.number]
        is_suspect = call.failures >= FAILURES_BEFORE_PROBES
        if is_suspect:
            await _probe(client)
            self._router.answered(endpoint)
        try:
            return await call.answer(client)
        except Unavailable as fault:
            if fault.status == 429:
                call.failures = 0  # probes that pass must not hide a limit that never lifts
                raise
            call.failures += FAILURES_BEFORE_PROBES if isinstance(fault, TimedOut) else 1
            if is_suspect:
                call.strikes += 1
            if call.strikes < MOST_STRIKES:
                raise
            return Answer.failed("server", f"it fails on this row, and answers others: {fault}")
        except Denied as denial:
            if denial.status not in (403, 404):
                raise
            await _probe(client)  # which is denied too, unless it was for this row's content
            return Answer.failed("server", str(denial))
        except Rejected as rejection:
            return Answer.failed("server", str(rejection))
        except Exception as error:  # the reply is no answer, or the row's own schema is broken
            return Answer.failed("generate", client.shown(cause_of(error)))

    def _back_off(self, endpoint: Endpoint[Call], fault: Unavailable, sent: float) -> None:
        client = self._clients[endpoint.number]
        now = time.monotonic()
        patience = self._settings.outage_seconds
        is_crowded = fault.status in (None, 429, 503)
        self._router.pause(endpoint, sent, now, min(fault.wait, patience), crowded=is_crowded)
        # A little late, so that the pause is over by the router's clock.
        asyncio.get_running_loop().call_later(endpoint.paused_until - now + 0.01, self._send_more)
        if self._router.outage_seconds(now) >= patience:
            self._ending = self._ending or RunError(
                f"The server has not answered for {patience:g} s (`server.outage_seconds`). "
                f"Last, {client.name} gave: {fault}"
            )
        elif endpoint.is_down and now >= self._next_warnings.get(client, 0.0):
            self._next_warnings[client] = now + SECONDS_BETWEEN_WARNINGS
            logger.warning("Pausing requests to %s, which gave: %s", client.name, fault)


async def _probe(client: Client) -> None:
    with suppress(Rejected):  # the server is there to say so
        await client.probe()


def _explain(denial: Denied, client: Client) -> str:
    if denial.status in (404, 405):
        cure = "Check `model`, and the URL, which mostly ends in /v1."
    elif client.has_key:
        cure = "Check the key, and what its account may use."
    else:
        cure = "No key was sent. Set `server.api_key_env` to the variable that holds it."
    return f"The server {client.name} refuses the job: {denial}\n{cure}"
