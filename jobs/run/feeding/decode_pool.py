"""Chooses the number of decode workers, and raises it while the replicas wait for them."""

import math

from mmbatch.jobs.cluster.workers import Cluster
from mmbatch.jobs.run.feeding.dispatch import Event, Fed
from mmbatch.pipeline.host.topology import current_topology
from mmbatch.pipeline.protocol import Encoded, Generated

FIRST_PER_REPLICA = 4
ITEMS_PER_WORKER = 32  # fewer would not pay for its start
CORES_PER_WORKER_ON_CPU = 16
MEASURED_SECONDS = 2.0  # for each replica, before each decision
MOST_FOR_SCAN = 8  # the driver takes in no more than these can scan
BUSY_ENOUGH = 0.95
HEADROOM = 1.25  # parcels differ, and shipping them takes a worker's time too


class DecodePool:
    """Only a cluster of our own has room to grow. It never shrinks: idle workers cost little."""

    def __init__(self, cluster: Cluster, chosen: int | None) -> None:
        """`chosen` is the job's `decode_workers`."""
        self._cluster = cluster
        self._chosen = chosen
        self._may_grow = False
        self._has_grown_for_scan = False
        self._workers = 1
        self._replicas = 1
        self._items = 0  # of the whole run, as far as is known
        self._decoded = 0
        self._measure_afresh()

    def grow_for_scan(self) -> None:
        """For a long scan that has so far found nothing for the model."""
        if self._has_grown_for_scan:
            return
        self._has_grown_for_scan = True
        room = self._cluster.room_for_decoders(model_is_idle=True)
        wanted = min(self._chosen or MOST_FOR_SCAN, room)
        if wanted > self._workers:
            self._workers = wanted
            self._cluster.begin(self._replicas, wanted)

    def start(self, device: str, replicas: int, items: int) -> None:
        """A lone replica on a CPU needs the cores. Several leave some, and a GPU leaves all."""
        self._replicas = replicas
        self._items = items
        self._may_grow = (device != "cpu" or replicas > 1) and not self._chosen
        self._cluster.begin(replicas, self._chosen or 1)
        if self._chosen:
            return
        if device == "cpu":
            self._grow(max(replicas, current_topology().usable_cpus // CORES_PER_WORKER_ON_CPU))
        else:
            self._grow(FIRST_PER_REPLICA * replicas)

    def watch(self, event: Event | None, items: int) -> None:
        """`items` are those that the scan has found so far."""
        self._items = max(self._items, items)
        if isinstance(event, Encoded):
            self._decoded += len(event.prepared.decoded)
            self._decoding += event.prepared.seconds
            self._working += event.seconds
        elif isinstance(event, Generated):
            self._working += event.seconds
        elif isinstance(event, Fed):
            self._fed += event.ended - event.started
            if self._may_grow and self._fed >= MEASURED_SECONDS * self._replicas:
                self._decide()

    def _decide(self) -> None:
        """A replica needs as many workers as there are seconds of decoding in one of its own."""
        if 0 < self._working < BUSY_ENOUGH * self._fed:
            self._grow(math.ceil(HEADROOM * self._replicas * self._decoding / self._working))
        self._measure_afresh()

    def _grow(self, wanted: int) -> None:
        wanted = min(wanted, (self._items - self._decoded) // ITEMS_PER_WORKER)
        if wanted > self._workers:
            self._workers = max(self._workers, min(wanted, self._cluster.room_for_decoders()))
            self._cluster.begin(self._replicas, self._workers)

    def _measure_afresh(self) -> None:
        self._fed = 0.0
        self._working = 0.0
        self._decoding = 0.0
