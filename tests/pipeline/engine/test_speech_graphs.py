"""Whisper's graphs without a GPU. A "graph" here repeats the operations of the step it captured."""

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

from mmbatch.models.families.whisper.family import Whisper
from mmbatch.models.hardware import Placement
from mmbatch.models.kernels import selection
from mmbatch.pipeline.engine import graphs, speech_graphs, transcriber
from mmbatch.pipeline.engine.speech_graphs import SpeechGraphs
from tests.support.encoders import family_of
from tests.support.fake_gpu import fake_gpu
from tests.support.jobs import TOLERANCE
from tests.support.media import melody, wav

CPU = Placement(torch.device("cpu"), torch.float32)
ROWS = [{"audio": wav(melody(seed, 0.9 * seed))} for seed in range(1, 7)]


class Recording(TorchDispatchMode):
    """Like a graph, it keeps numbers and shapes as they were, and reads tensors where they lie."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        assert "local_scalar" not in str(operator)
        assert "lift_fresh" not in str(operator)
        result = operator(*args, **kwargs or {})
        self.calls.append((operator, args, kwargs or {}, result))
        return result

    def replay(self, output):
        again = {}
        for operator, *inputs, result in self.calls:
            args, kwargs = tree_map(lambda x: again.get(id(x), x), inputs)
            fresh = tree_leaves(operator(*args, **kwargs))
            again.update(zip(map(id, tree_leaves(result)), fresh, strict=True))
        return output.copy_(again[id(output)])


@pytest.fixture
def replays(monkeypatch):
    calls = []

    def capture(compute, device, pool):
        with Recording() as recording:
            output = compute()
        return lambda: calls.append(recording) or recording.replay(output)

    monkeypatch.setenv("MMBATCH_KERNELS", "portable")  # the compiled ones can't be recorded
    monkeypatch.setattr(graphs, "capture", capture)
    monkeypatch.setattr(speech_graphs, "LEAST_TOKENS", 8)
    selection.forget_kernels_in_use()
    return calls


def batch(family, count, seed):
    windows = torch.randn(count, 150, 32, generator=torch.Generator().manual_seed(seed))
    return windows, [family.start_tokens] * count


@torch.inference_mode()
def logits_of(steps, windows, start_tokens, lengths):
    """Each window's, as it is fed tokens of its own until it has its length."""
    logits = [[row] for row in steps.begin(windows, start_tokens)[0]]
    left = list(range(len(windows)))
    for step in range(1, max(lengths)):
        kept = [place for place, window in enumerate(left) if lengths[window] > step]
        left = [left[place] for place in kept]
        rows = steps.advance(kept, [10 + 7 * window + step for window in left])
        for window, row in zip(left, rows, strict=True):
            logits[window].append(row)
    return [torch.stack(rows) for rows in logits]


def assert_same(ours, expected):
    torch.testing.assert_close(ours, expected, atol=TOLERANCE, rtol=0)


def test_batches_that_shrink_and_grow_equal_the_eager_steps(checkpoint, replays, no_fallback):
    """The last batch's longest window fills the context."""
    family = family_of(checkpoint("whisper"))
    decoder = family.load_decoder(CPU)
    steps = SpeechGraphs(decoder, 7)
    for seed, lengths in enumerate([[3, 9], [2, 9, 1, 4, 14, 6, 20], [5, 3, 12], [7, 60]]):
        inputs = (*batch(family, len(lengths), seed), lengths)
        assert_same(logits_of(steps, *inputs), logits_of(decoder, *inputs))
    assert len(replays) > 5 * len(set(replays)) > 0
    assert selection.kernels_in_use()["decode_step"] == ["cuda_graphs"]


def test_a_window_of_nan_harms_no_neighbour_and_no_successor(checkpoint, replays, no_fallback):
    family = family_of(checkpoint("whisper"))
    decoder = family.load_decoder(CPU)
    steps = SpeechGraphs(decoder, 4)
    windows, start_tokens = batch(family, 3, 0)
    expected = logits_of(decoder, windows, start_tokens, [9, 4, 4])
    faulty = windows.index_fill(0, torch.tensor([0]), torch.nan)
    assert_same(logits_of(steps, faulty, start_tokens, [9, 4, 4])[1:], expected[1:])
    assert_same(logits_of(steps, windows, start_tokens, [9, 4, 4]), expected)


def absent(*arguments):
    raise RuntimeError("this GPU captures nothing")


@pytest.mark.parametrize("capture", [None, absent, lambda compute, *_: lambda: -compute()])
def test_a_job_gives_the_same_transcripts(jobs, checkpoint, replays, capture, monkeypatch, caplog):
    settings = {"model": checkpoint("whisper"), "prompt": "{audio}", "max_tokens": 12}
    settings |= {"engine": {"max_sequences": 5}, "logprobs": True}
    eager = jobs.run(ROWS, **settings)
    assert not replays
    monkeypatch.setattr(transcriber, "suits_graphs", lambda placement: True)
    if capture:
        monkeypatch.setattr(graphs, "capture", capture)
    result = jobs.run(ROWS, **settings)
    assert result.column("response") == eager.column("response")
    assert result.column("response_logprobs") == [
        pytest.approx(one, abs=TOLERANCE) for one in eager.column("response_logprobs")
    ]
    assert caplog.text.count("A CUDA graph failed") == bool(capture)
    assert ("decode_step" in result.report["kernels"]) == (not capture)


def test_only_a_gpu_takes_graphs_unless_portable_kernels_are_asked_for(monkeypatch):
    gpu = Placement(torch.device("cuda", 0), torch.bfloat16)
    monkeypatch.delenv("MMBATCH_KERNELS", raising=False)
    assert [speech_graphs.suits_graphs(one) for one in (CPU, gpu)] == [False, True]
    monkeypatch.setenv("MMBATCH_KERNELS", "portable")
    assert not speech_graphs.suits_graphs(gpu)


@pytest.mark.skipif(not torch.backends.cuda.is_built(), reason="torch was built without CUDA")
def test_no_tensor_is_left_behind_and_no_step_waits(checkpoint, monkeypatch):
    family = Whisper(checkpoint("whisper"), {})
    placement = fake_gpu(monkeypatch, family.folder, torch.bfloat16)
    monkeypatch.setattr(graphs, "capture", lambda compute, *_: compute)
    monkeypatch.setattr(speech_graphs, "agrees", lambda name, fast, eager: fast() is not None)
    with FakeTensorMode(allow_non_fake_inputs=True), torch.inference_mode():
        decoder = family.load_decoder(placement)
        # A batch's first step waits, for the belief that there is no speech.
        decoder.begin = lambda windows, *tokens: decoder.opening_logits(windows)
        steps = SpeechGraphs(decoder, 8)
        steps.begin(torch.empty(6, 150, 32, dtype=torch.bfloat16), [])
        for kept in ([0, 1, 2, 3, 4, 5], [0, 1, 2, 3, 4, 5], [2, 3, 4, 5], [0, 1]):
            logits = steps.advance(kept, kept)
            assert (logits.device, len(logits)) == (placement.device, len(kept))
