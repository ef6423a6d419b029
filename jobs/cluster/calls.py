"""The driver's typed calls to the stages. Each method sends a function of this module."""

from dataclasses import dataclass

from mmbatch.jobs.cluster.workers import Cluster, Pending, Worker
from mmbatch.pipeline.protocol import (
    Backend,
    Encoded,
    Generated,
    Handoffs,
    Hardware,
    Layouts,
    Parcel,
    Prepared,
    Preparer,
    Setup,
    StoreContents,
    StoreLookup,
)
from mmbatch.pipeline.request import Item


@dataclass(frozen=True)
class ReplicaClient:
    """Calls the `Backend` on one model worker."""

    cluster: Cluster
    setup: Setup
    worker: Worker

    def hardware(self) -> Pending[Hardware]:
        return self.cluster.submit(self.setup, self.worker, hardware)

    def reset(self, halvings: int) -> Pending[None]:
        return self.cluster.submit(self.setup, self.worker, reset, halvings)

    def store_identity(self) -> Pending[bytes]:
        return self.cluster.submit(self.setup, self.worker, store_identity)

    def store_contents(self, most_bytes: int) -> Pending[StoreContents | None]:
        return self.cluster.submit(self.setup, self.worker, store_contents, most_bytes)

    def look_up(self, items: list[Item]) -> Pending[StoreLookup]:
        return self.cluster.submit(self.setup, self.worker, look_up, items)

    def encode(self, prepared: Pending[Prepared]) -> Pending[Encoded]:
        return self.cluster.submit_after(self.setup, self.worker, encode, prepared)

    def generate(self, handoffs: Handoffs, *, pin: bytes | None, drain: bool) -> Pending[Generated]:
        return self.cluster.submit(
            self.setup, self.worker, generate, handoffs, pin=pin, drain=drain
        )

    def flush(self) -> Pending[None]:
        return self.cluster.submit(self.setup, self.worker, flush)


@dataclass(frozen=True)
class DecodeClient:
    """Calls the `Preparer` on whichever decode worker is least busy."""

    cluster: Cluster
    setup: Setup

    def ready(self) -> Pending[None]:
        return self.cluster.submit(self.setup, None, ready)

    def expect_media(self) -> Pending[None]:
        return self.cluster.submit(self.setup, None, expect_media)

    def prepare(self, parcel: Parcel) -> Pending[Prepared]:
        return self.cluster.submit(self.setup, None, prepare, parcel)

    def layouts(self, prepared: Pending[Prepared]) -> Pending[Layouts]:
        """Taken where the parcel lies, so that its pixels don't come to the driver."""
        return self.cluster.submit_after(self.setup, prepared.worker, layouts, prepared)


def hardware(backend: Backend) -> Hardware:
    return backend.hardware()


def reset(backend: Backend, halvings: int) -> None:
    backend.reset(halvings)


def store_identity(backend: Backend) -> bytes:
    return backend.store_identity()


def store_contents(backend: Backend, most_bytes: int) -> StoreContents | None:
    return backend.store_contents(most_bytes)


def look_up(backend: Backend, items: list[Item]) -> StoreLookup:
    return backend.look_up(items)


def encode(backend: Backend, prepared: Prepared) -> Encoded:
    return backend.encode(prepared)


def generate(backend: Backend, handoffs: Handoffs, *, pin: bytes | None, drain: bool) -> Generated:
    return backend.generate(handoffs, pin=pin, drain=drain)


def flush(backend: Backend) -> None:
    backend.flush()


def ready(preparer: Preparer) -> None:
    """A worker builds its stage on the first call, which refuses a bad processor or template."""


def expect_media(preparer: Preparer) -> None:
    preparer.expect_media()


def prepare(preparer: Preparer, parcel: Parcel) -> Prepared:
    return preparer.prepare(parcel)


def layouts(preparer: Preparer, prepared: Prepared) -> Layouts:
    return prepared.shipped_layouts()
