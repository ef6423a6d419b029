"""The ways in which checkpoints store experts, and LoRAs on them."""

import json

import pytest
import safetensors.torch
import torch

from mmbatch import JobError
from mmbatch.models.kernels import grouped
from mmbatch.models.nn.layers import mlp
from tests.models.checkpoint.test_adapters import train
from tests.models.families.test_text import changed
from tests.support.jobs import assert_matches, chat_of

ROWS = [{"a": "Is there a cat in the image?"}, {"a": "Why?"}]
CHATS = [chat_of(row["a"]) for row in ROWS]
BLOCK = 16
FP8 = {"quantization_config": {"quant_method": "fp8", "weight_block_size": [BLOCK, BLOCK]}}


def rewritten(model, folder, change, **keys):
    """`change` gives, for each tensor of the experts, those that take its place."""
    changed(model, folder, **keys)
    tensors = {}
    for name, tensor in safetensors.torch.load_file(model / "model.safetensors").items():
        tensors |= change(name, tensor) if ".experts." in name else {name: tensor}
    tensors = {name: tensor.contiguous().clone() for name, tensor in tensors.items()}
    safetensors.torch.save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


def turned(name, tensor):
    return {name: tensor.mT}


def one_by_one(name, tensor):
    prefix, kind = name.rsplit(".", 1)
    kinds = ["gate_proj", "up_proj"] if kind == "gate_up_proj" else [kind]
    return {
        f"{prefix}.{expert}.{kind}.weight": part
        for expert, weight in enumerate(tensor)
        for kind, part in zip(kinds, weight.chunk(len(kinds)), strict=True)
    }


def run(jobs, model, **settings):
    return jobs.run(ROWS, model=model, prompt="{a}", **settings)


@pytest.mark.parametrize("layout", [turned, one_by_one])
def test_layouts(jobs, checkpoint, tmp_path, layout):
    model = checkpoint("qwen3_vl_moe")
    assert_matches(run(jobs, rewritten(model, tmp_path / "m", layout)), model, CHATS)


def test_experts_of_another_size_are_refused(jobs, checkpoint, tmp_path):
    model = rewritten(checkpoint("qwen3_vl_moe"), tmp_path / "m", lambda n, t: {n: t[:-1]})
    with pytest.raises(JobError, match=r"experts have the shapes \[5, 48, 48\]"):
        run(jobs, model)


def scales_of(tensor, grain):
    """The stored scales, and the same for each weight. Powers of two lose nothing."""
    *experts, rows, columns = tensor.shape
    sides = {"block": (-(-rows // BLOCK), -(-columns // BLOCK)), "column": (1, columns)}
    shape = (*experts, *sides.get(grain, (1, 1)))
    grid = 2.0 ** -(torch.arange(torch.Size(shape).numel()).view(shape) % 3 + 3)
    if grain == "block":
        spread = grid.repeat_interleave(BLOCK, -2).repeat_interleave(BLOCK, -1)
        return grid, spread[..., :rows, :columns]
    return grid.flatten() if grain == "expert" else grid, grid


@pytest.mark.parametrize(
    ("layout", "grain"),
    [(turned, "block"), (one_by_one, "block"), (turned, "column"), (turned, "expert")],
)
def test_fp8(jobs, checkpoint, tmp_path, layout, grain):
    def quantised(name, tensor):
        tensors = {}
        for own_name, weight in layout(name, tensor).items():
            grid, spread = scales_of(weight, grain)
            tensors[own_name] = (weight / spread).to(torch.float8_e4m3fn)
            tensors[f"{own_name}_scale_inv"] = grid
        return tensors

    def rounded(name, tensor):
        weights = []
        for weight in layout(name, tensor).values():
            spread = scales_of(weight, grain)[1]
            weights.append((weight / spread).to(torch.float8_e4m3fn).float() * spread)
        return {name: weights[0].mT if layout is turned else torch.cat(weights).view(tensor.shape)}

    model = checkpoint("qwen3_vl_moe")
    result = run(jobs, rewritten(model, tmp_path / "fp8", quantised, **FP8))
    assert_matches(result, rewritten(model, tmp_path / "floats", rounded), CHATS)


def test_torchs_grouped_product(jobs, checkpoint, monkeypatch):
    """A GPU takes this path."""
    monkeypatch.setattr(mlp, "make_grouped_linear", lambda one, int8: grouped.StackedLinear(one))
    assert_matches(run(jobs, checkpoint("qwen3_moe")), checkpoint("qwen3_moe"), CHATS)


def test_a_lora_beside_the_experts(jobs, checkpoint, tmp_path):
    model = checkpoint("qwen3_5_moe")
    layers = r".*language_model.*\.(q_proj|in_proj_qkv|in_proj_a|out_proj|shared_expert\.up_proj)"
    merged = train(model, tmp_path / "lora", target_modules=layers).merge_and_unload()
    merged.save_pretrained(changed(model, tmp_path / "merged"))
    assert_matches(run(jobs, model, adapter=tmp_path / "lora"), tmp_path / "merged", CHATS)


def test_a_lora_on_one_expert(jobs, checkpoint, tmp_path):
    """As PEFT wrote them while transformers kept a layer for each expert."""
    generator = torch.Generator().manual_seed(0)
    down, up = torch.randn(4, 24, generator=generator), torch.randn(48, 4, generator=generator)
    layer, lora = "base_model.model.model.language_model.layers.0.mlp.experts.2", tmp_path / "lora"
    lora.mkdir()
    (lora / "adapter_config.json").write_text(json.dumps({"r": 4, "lora_alpha": 1}))
    factors = {f"{layer}.down_proj.lora_A.weight": down, f"{layer}.down_proj.lora_B.weight": up}
    safetensors.torch.save_file(factors, lora / "adapter_model.safetensors")

    def merged(name, tensor):
        if name.endswith("layers.0.mlp.experts.down_proj"):
            tensor = tensor.clone()
            tensor[2] += up @ down / 4
        return {name: tensor}

    model = checkpoint("qwen3_vl_moe")
    result = run(jobs, rewritten(model, tmp_path / "each", one_by_one), adapter=lora)
    assert_matches(result, rewritten(model, tmp_path / "merged", merged), CHATS)
    with pytest.raises(JobError, match=r"changes experts .* stacked in one tensor"):
        run(jobs, model, adapter=lora)
