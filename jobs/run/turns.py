"""Has the workers hold one of the job's models at a time."""

from dataclasses import replace

from mmbatch.jobs.cluster.calls import DecodeClient
from mmbatch.jobs.cluster.workers import DECODE, Cluster, with_replicas
from mmbatch.jobs.run.feeding.dispatch import Dispatcher, Emit, Routines
from mmbatch.jobs.run.feeding.replicas import replicas_on, with_cpu_replicas
from mmbatch.jobs.run.job_models import modalities_of
from mmbatch.jobs.run.preflight import CheckedJob
from mmbatch.jobs.run.progress import ProgressDisplay
from mmbatch.jobs.run.startup import ExpectedWork, start_model
from mmbatch.jobs.run.steps.queues import Queues
from mmbatch.pipeline.protocol import Hardware, Setup


class Turns:
    def __init__(
        self,
        checked: CheckedJob,
        setups: list[Setup],
        cluster: Cluster,
        dispatcher: Dispatcher,
        progress: ProgressDisplay,
    ) -> None:
        """`setups` has one for each model."""
        self._checked = checked
        self._setups = setups
        self._cluster = cluster
        self._dispatcher = dispatcher
        self._progress = progress
        self.loaded: int | None = None

    @property
    def setup(self) -> Setup:
        return self._setups[self.loaded or 0]

    def load(
        self, queues: Queues, work: ExpectedWork, seen: set[str] | None
    ) -> tuple[Hardware, int]:
        """The model whose turn it is. Returns the number of replicas too.

        `seen` are the modalities of all requests, if the scan has ended.
        """
        job = self._checked.job
        number = queues.turn
        if self.loaded is None:
            self._choose_cpu_replicas(work)
            self._check_others(number)
        modalities = modalities_of(self._checked.models.used[number], self._checked.columns)
        if seen is not None:
            modalities &= seen
        setup = replace(
            self._setups[number],
            modalities=tuple(sorted(modalities)),
            item_count=None if seen is None else work.items,
        )
        setup, hardware = start_model(
            setup, self._cluster, self._dispatcher, self._progress, queues.current
        )
        self._setups[number] = setup
        self.loaded = number
        return hardware, replicas_on(hardware, setup, job, work.rows)

    def _choose_cpu_replicas(self, work: ExpectedWork) -> None:
        """Workers are not ended between turns, so the largest model decides."""
        job = self._checked.job
        sized = [with_cpu_replicas(setup, job, work.rows, work.items) for setup in self._setups]
        replicas = min(setup.engine.replicas or 1 for setup in sized)
        self._setups = [with_replicas(setup, replicas) for setup in self._setups]

    def _check_others(self, first: int) -> None:
        """A wrong setting of a later model refuses the job now, and not after hours."""
        others = [setup for setup in self._setups if setup.model_number != first]

        def check(emit: Emit) -> None:
            while others:
                DecodeClient(self._cluster, others.pop()).ready().result()

        def wanted() -> Routines | None:
            if not others:
                return None
            return {"check": check} if self._cluster.workers(DECODE) else {}

        for _ in self._dispatcher.stream(wanted):
            self._progress.note("checking the models")
