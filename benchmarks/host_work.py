"""The host's work for a decode step of 256 rows with a repetition penalty, beside a release's.

The engine takes its path for a GPU, but the decoder computes nothing and its vocabulary is small.
"""

import argparse
import random
import subprocess
import time
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from statistics import median
from types import SimpleNamespace
from typing import Any

import torch

ROWS = 256
PROMPT_TOKENS = 400
VOCABULARY = 512
STEPS = 90
TARGET = 0.25


class Idle:
    """A decoder for today's engine, and for the first release's."""

    context_tokens = 4096
    vocabulary_size = VOCABULARY
    heads = 28
    kv_shape = (1, 4, 2)
    shortest_window = state_shape = None
    suits_graphs = True
    has_regimes = False

    def __init__(self) -> None:
        from mmbatch.models.hardware import Placement

        self.placement = Placement(torch.device("cpu"), torch.float32)
        self.rope = SimpleNamespace(regime=self.regime)
        self._logits = torch.randn(ROWS, VOCABULARY)

    def regime(self, sequence_length: int) -> int:
        return 0

    def spans(self, prompt: Any) -> tuple[range, ...]:
        return ()

    def __call__(self, batch: Any) -> torch.Tensor:
        return self._logits[: len(batch.logit_rows)]


def take_the_gpu_path() -> tuple[Any, int]:
    """Returns this release's `Prompt`, and its size of a block on a GPU."""

    def capture(compute: Any, device: Any, pool: Any) -> Any:
        result = compute()
        return lambda: result

    def patch(module: str, name: str, value: Any) -> None:
        setattr(import_module(f"mmbatch.pipeline.engine.{module}"), name, value)

    patch("graphs", "capture", capture)
    if find_spec("mmbatch.models.kernels.flash"):
        flash = import_module("mmbatch.models.kernels.flash").FlashAttention
        patch("runner", "choose_attention", lambda *sizes: flash)
        return import_module("mmbatch.models.layout").Prompt, 256
    triton = import_module("mmbatch.models.kernels.gpu.attention").TritonAttention
    patch("model_runner", "choose_paged_attention", lambda *sizes: triton.for_group(7))
    patch("engine", "is_on_gpu", lambda placement: True)
    return import_module("mmbatch.models.inputs.layout").Prompt, 16


def step_milliseconds(text_tokens: int) -> float:
    """The rest of a prompt is one token over and over, as an image's is."""
    from mmbatch.pipeline.engine.engine import Engine
    from mmbatch.pipeline.engine.sampler import Sampler
    from mmbatch.pipeline.settings import EngineSettings, Sampling

    prompt_class, block_tokens = take_the_gpu_path()
    settings = EngineSettings(
        batch_tokens=8192, max_sequences=ROWS, kv_tokens=ROWS * 1024, block_tokens=block_tokens
    )
    decoder: Any = Idle()
    engine = Engine(decoder, settings, Sampler(Sampling(max_tokens=500), frozenset(), 1.05), "")
    rng = random.Random(0)
    for row in range(ROWS):
        tokens = rng.sample(range(VOCABULARY), text_tokens) + [0] * (PROMPT_TOKENS - text_tokens)
        engine.add(bytes([row]), prompt_class(tokens), b"", {})
    seconds = []
    for _ in range(STEPS):
        started = time.process_time()
        engine.step()
        seconds.append(time.process_time() - started)
    return 1000 * median(seconds[STEPS // 3 :])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("released", type=Path, nargs="?", help="the Python of ea2282d's install")
    args = parser.parse_args()
    torch.set_num_threads(1)
    lengths = (40, 300)
    ours = [step_milliseconds(length) for length in lengths]
    if not args.released:
        print(*ours)
        return
    printed = subprocess.check_output([args.released, __file__], text=True)
    for length, now, before in zip(lengths, ours, map(float, printed.split()), strict=True):
        verdict = "met" if now / before <= TARGET else "MISSED"
        print(
            f"{length} of {PROMPT_TOKENS} prompt tokens are text: {now:.2f} ms against "
            f"{before:.2f} ms, {now / before:.2f}x; target {TARGET}: {verdict}"
        )


if __name__ == "__main__":
    main()
