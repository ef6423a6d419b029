"""What the driver needs of a cluster, whether that is Dask or its own process."""

import gc
import sys
from collections.abc import Callable
from dataclasses import replace
from typing import Concatenate, Final, Literal, NamedTuple, ParamSpec, Protocol, TypeVar

from mmbatch.jobs.cluster.threads import keep_threads_within_quota
from mmbatch.pipeline.backends import make_backend, make_preparer
from mmbatch.pipeline.protocol import Backend, Preparer, Setup

Role = Literal["decode", "model"]
"""A role's name is also the name of its Dask resource."""
DECODE: Final = "decode"
MODEL: Final = "model"

Stage = Backend | Preparer
StageT = TypeVar("StageT", Backend, Preparer)
Arguments = ParamSpec("Arguments")
Input = TypeVar("Input")
Result = TypeVar("Result")
Result_co = TypeVar("Result_co", covariant=True)


class Worker(NamedTuple):
    """A process in one role. A process that has both roles is two workers."""

    role: Role
    name: str
    address: str = ""
    number: int = 0  # among its host's workers in this role
    gpu: int = 0  # a replica's, among those that its process sees

    @property
    def host(self) -> str:
        return host_of(self.address)


class WorkerLost(Exception):
    """A call will never return, because a worker that it needs is gone."""

    def __init__(self, worker: Worker) -> None:
        super().__init__(worker.name)
        self.worker = worker


class Pending(Protocol[Result_co]):
    """A call that has been sent to a worker."""

    @property
    def worker(self) -> Worker: ...

    def result(self) -> Result_co:
        """Waits for it. Raises `WorkerLost` if it will never come."""


class Cluster(Protocol):
    """Runs functions on workers. A function's first argument is that worker's stage."""

    def workers(self, role: Role) -> list[Worker]: ...

    def begin(self, replicas: int, decode_workers: int) -> None:
        """The job has been accepted. A cluster of our own now grows to this size.

        A later call may make it grow further.
        """

    def room_for_decoders(self, *, model_is_idle: bool = False) -> int:
        """The most decode workers that it could have of its own, by the cores and the memory."""

    def submit(
        self,
        setup: Setup,
        worker: Worker | None,
        function: Callable[Concatenate[StageT, Arguments], Result],
        *args: Arguments.args,
        **kwargs: Arguments.kwargs,
    ) -> Pending[Result]:
        """Without a `worker`, the decode worker with the fewest open calls takes it."""

    def submit_after(
        self,
        setup: Setup,
        worker: Worker,
        function: Callable[[StageT, Input], Result],
        earlier: Pending[Input],
    ) -> Pending[Result]:
        """The earlier call's result goes from worker to worker, and not through the driver."""

    def choose_decoder(self, setup: Setup, host: str | None) -> Worker:
        """One with few open calls, on that host if it has such a one."""

    def submit_beside(
        self,
        worker: Worker,
        function: Callable[Arguments, Result],
        *args: Arguments.args,
        **kwargs: Arguments.kwargs,
    ) -> Pending[Result]:
        """A call that needs no stage. It runs in a thread of its own, beside the stage's calls."""

    def poll(self) -> None:
        """Notice who has come and gone."""

    def interrupt(self) -> None:
        """Make every call that is waited for end soon."""

    def close(self) -> None: ...


def host_of(address: str) -> str:
    return address.rpartition(":")[0]


def with_replicas(setup: Setup, replicas: int) -> Setup:
    """For a stage, `engine.replicas` is how many share its cores and memory, if it is on a CPU."""
    return replace(setup, engine=setup.engine.model_copy(update={"replicas": replicas}))


def free_closed_stages() -> None:
    """The next model's KV cache is sized by the memory that is free."""
    gc.collect()
    if "mmbatch.models.hardware" in sys.modules:  # a server's stages have no torch
        from mmbatch.models.hardware import return_freed_memory

        return_freed_memory()


def build_stage(setup: Setup, worker: Worker) -> Stage:
    if not setup.server:
        keep_threads_within_quota()
    if worker.role == DECODE:
        return make_preparer(setup, worker.number)
    return make_backend(setup, worker.number, worker.gpu)
