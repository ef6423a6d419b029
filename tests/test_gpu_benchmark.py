"""`make bench-gpu`, as far as it goes without a GPU."""

import json
import os
import sys
import time
from contextlib import closing
from pathlib import Path

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.gpu import figures
from benchmarks.gpu.__main__ import main
from benchmarks.gpu.budget import Budget
from benchmarks.gpu.busy import BusySamples
from benchmarks.gpu.models import SHAPES, random_model
from benchmarks.gpu.workload import write_lines
from benchmarks.limit import needed_flop
from tests.support.media import picture
from tests.support.processes import wait_until

PUBLISHED = {
    "Qwen2.5-VL-7B": 8_292_166_656,
    "SmolVLM2-2.2B": 2_246_784_880,
    "SmolVLM2-256M": 256_484_928,
}


@pytest.mark.parametrize("name", SHAPES)
def test_the_shapes_are_the_real_ones(name):
    config, processor = SHAPES[name](small=False)
    assert random_model(config, "meta", torch.bfloat16).num_parameters() == PUBLISHED[name]
    assert len(processor.tokenizer) == config.text_config.vocab_size


@pytest.mark.parametrize("name", list(SHAPES)[:2])
def test_the_limit_counts_what_transformers_multiplies(name, tmp_path):
    config, processor = SHAPES[name](small=True)
    config.save_pretrained(tmp_path)
    model = random_model(config, "cpu", torch.float32)
    model.set_attn_implementation("eager")
    chat = [{"role": "user", "content": [{"type": "image", "image": picture(0, (224, 112))}]}]
    inputs = processor.apply_chat_template(
        chat, tokenize=True, return_dict=True, return_tensors="pt"
    )
    with FlopCounterMode(display=False) as counter:
        model(**inputs, logits_to_keep=1)
    tokens = inputs["input_ids"]
    text = config.text_config
    attention = 4 * text.num_hidden_layers * text.hidden_size * tokens.numel() ** 2
    report = {"job": {"model": tmp_path}, "prefill_tokens": tokens.numel()}
    report["encoder_units"] = int((tokens == config.image_token_id).sum())
    report |= dict.fromkeys(["media_encoded", "output_tokens", "rows_answered"], 1)
    assert needed_flop(report) == pytest.approx(counter.get_total_flops() - attention, rel=0.01)


def test_the_whole_script_on_tiny_shapes(tmp_path, capsys, monkeypatch):
    lines = write_lines(tmp_path / "photos", 4, (112, 84)).read_text().splitlines()
    limits = {json.loads(line)["body"]["max_tokens"] for line in lines}
    assert len(limits) == 4
    monkeypatch.chdir(Path(__file__).parent.parent)
    monkeypatch.setattr("benchmarks.gpu.__main__.visible_gpus", list)
    main(["--allow-cpu", "--models", "Qwen2.5-VL-7B", "--rows", "4", "--set", "scheduler=inline"])
    printed = capsys.readouterr().out
    assert "4 of 4 rows" in printed
    assert f"and {sum(limits) / 4:.0f} out for each" in printed
    assert "mmbatch / the limit" in printed
    assert "mmbatch / transformers" in printed


def test_the_figures_and_their_targets(monkeypatch):
    monkeypatch.setattr(figures, "needed_flop", lambda report: 8e15)
    report = {"seconds": {"total": 50, "startup": 30}, "rows": 1000, "rows_answered": 1000}
    report |= {"prompt_tokens": 1, "output_tokens": 1, "steps": 200, "graph_steps": 170}
    report |= {"bottleneck": {"seconds": {}}, "decode_workers": 4, "kernels": {}}
    rate, *verdicts = list(figures.of_run(report, 0.9, 8e14))[:4]
    assert "50.0 rows/s" in rate
    assert verdicts == [
        "  device busy: 0.90; target 0.85: met",
        "  mmbatch / the limit: 2.00x; target 1.6: MISSED",
        "  steps under graphs: 0.85 of 200; target 0.8: met",
    ]
    _, ratio = figures.of_peer("transformers", {"rows": 200, "seconds": 20}, report)
    assert ratio == "  mmbatch / transformers: 5.00x the rows a second; target 4: met"


def test_the_busy_share_is_that_of_the_steady_time(tmp_path, monkeypatch):
    program = tmp_path / "nvidia-smi"
    program.write_text('#!/bin/sh\n[ "$3" = --id=GPU-a ] && echo 80\n')
    program.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    started = time.time()
    with closing(BusySamples("GPU-a")) as samples:
        assert wait_until(lambda: samples.share(started, time.time())) == 0.8
        assert samples.share(0, started) is None


def test_a_part_is_stopped_at_its_limit(capsys):
    sleep = [sys.executable, "-c", "import time; time.sleep(600)"]
    assert not Budget(600, {}).run("slow", sleep, 0.2)
    assert not Budget(0, {}).run("late", sleep, 600)
    printed = capsys.readouterr().out
    assert "slow: stopped" in printed
    assert "late: left out" in printed
