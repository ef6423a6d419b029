"""One of a job's models in a plan: its back end, and what its requests would cost."""

from collections import Counter
from contextlib import ExitStack, closing
from dataclasses import replace

from mmbatch.jobs.run.job_models import JobModel
from mmbatch.models.errors import JobError
from mmbatch.pipeline.plain.forecast import PlainForecast
from mmbatch.pipeline.protocol import Setup, refusal_to_load
from mmbatch.pipeline.request import Answer, Request, RequestHash
from mmbatch.pipeline.stages.forecast import ContentOf, Forecast, Measured
from mmbatch.pipeline.stages.vector_forecast import VectorForecast


class PlannedModel:
    def __init__(self, model: JobModel, setup: Setup, resources: ExitStack) -> None:
        """What it opens is closed with `resources`."""
        self.model = model
        self.setup = setup
        self._resources = resources
        self.forecast = resources.enter_context(closing(_start_forecast(setup)))
        self.answers_by_cap: Counter[int] = Counter()  # by their `max_tokens`
        self.backend_reason: str | None = None

    def settle_once(self, modalities: set[str]) -> None:
        if self.backend_reason is None:
            self.backend_reason = self._settle_backend(tuple(sorted(modalities)))

    def measure(self, requests: list[Request], content_of: ContentOf) -> dict[RequestHash, Answer]:
        """Empty answers, and the failures that a run would have."""
        all_measured = self.forecast.measure(requests, content_of)
        return {one.request.hash: self._answer_for(one) for one in all_measured}

    def _settle_backend(self, modalities: tuple[str, ...]) -> str:
        """Goes over to transformers where a run would. Returns the reason for the back end."""
        checkpoint = self.model.checkpoint
        if self.model.job.backend == "transformers":
            return "the job asks for it"
        if not self.setup.generic:
            return checkpoint.engine_obstacle() or f"{checkpoint.family.name} has its own family"
        from mmbatch.pipeline.plain.fitness import generic_outlook

        setup = replace(self.setup, modalities=modalities)
        outlook = generic_outlook(setup, self.forecast.placement)
        if outlook.obstacle:
            self.setup = setup.fallen_back(outlook.obstacle)
            self.forecast.close()
            self.forecast = self._resources.enter_context(closing(_start_forecast(self.setup)))
            return outlook.obstacle
        if outlook.is_certain:
            return "the generic family has passed its check on this checkpoint"
        return "the generic family, if it passes its check in the first run; else transformers"

    def _answer_for(self, measured: Measured) -> Answer:
        request, outcome, passes = measured
        if isinstance(outcome, Answer):
            return outcome
        task = self.setup.answering[request.task]
        cap = task.max_tokens if task.generates else 0
        self.answers_by_cap[cap] += passes
        return Answer("", "stop", len(outcome.token_ids) * passes, 0)


def _start_forecast(setup: Setup) -> Forecast:
    import transformers

    transformers.logging.set_verbosity_error()
    try:
        if setup.checkpoint.family.embeds:
            return VectorForecast(setup)
        return PlainForecast(setup) if setup.backend == "transformers" else Forecast(setup)
    except Exception as error:
        raise JobError(refusal_to_load(error)) from error
