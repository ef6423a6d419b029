"""What requests would cost on SigLIP or CLIP, which only encode."""

from mmbatch.models.families.dual_encoders import DualEncoder
from mmbatch.models.inputs.layout import Prompt
from mmbatch.pipeline.protocol import Layouts
from mmbatch.pipeline.request import Answer, Request
from mmbatch.pipeline.stages.forecast import Forecast
from mmbatch.pipeline.stages.vectors import token_ids_of_choice


class VectorForecast(Forecast):
    def _check_tasks(self) -> None:
        assert isinstance(self._family, DualEncoder)
        for task in self._answering:
            for choice in task.choices or ():
                token_ids_of_choice(self._family, choice)

    def _as_text(self, prompt: Prompt) -> str:
        return "[image]" * len(prompt.items)

    def _count_prefill(self, request: Request, prompt: Prompt, passes: int) -> Prompt | Answer:
        return Prompt([]) if prompt.items else Answer.failed("prompt", "the row has no image")

    def _count_repeats(self, request: Request, layouts: Layouts) -> None:
        """An item is encoded once, whatever comes before it."""
