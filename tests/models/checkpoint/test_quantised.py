"""Quantised checkpoints, against transformers' own dequantisation."""

import json
import shutil

import pytest
import safetensors.torch
import torch
import transformers
from compressed_tensors.compressors import ModelCompressor
from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config

from mmbatch import JobError
from mmbatch.models.checkpoint import find_checkpoint
from tests.models.checkpoint.test_adapters import assert_matches_peft, load, model_class, train
from tests.support.jobs import TOLERANCE, chat_of, reference
from tests.support.media import photo

AUTO = transformers.AutoModelForCausalLM
FP8 = {"type": "float", "num_bits": 8}


def with_settings(folder, settings):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": settings}))
    return folder


def fp8(base, folder, block, scale_name="weight_scale_inv", scale_shape=None):
    """Returns the weights that it stands for, by name."""
    shutil.copytree(base, folder)
    tensors = safetensors.torch.load_file(base / "model.safetensors")
    exact = dict(tensors)
    for name in [name for name in tensors if name.endswith("_proj.weight")]:
        weight = tensors[name]
        height, width = min(block[0], weight.shape[0]), min(block[1], weight.shape[1])
        largest = torch.max_pool2d(weight.abs()[None], (height, width), ceil_mode=True)[0]
        spread = torch.kron(largest / 448, torch.ones(height, width))
        spread = spread[: weight.shape[0], : weight.shape[1]]
        tensors[name] = (weight / spread).to(torch.float8_e4m3fn)
        exact[name] = tensors[name].float() * spread
        scale = (largest / 448).reshape(largest.shape if scale_shape is None else scale_shape)
        tensors[name.replace("weight", scale_name)] = scale
    safetensors.torch.save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    blocks = {"weight_block_size": block} if scale_shape is None else {}
    with_settings(folder, {"quant_method": "fp8", "activation_scheme": "dynamic", **blocks})
    return exact


def compressed(base, folder, stored_as, weights, dtype=torch.float32):
    """As the compressed-tensors library writes it."""
    shutil.copytree(base, folder)
    model = AUTO.from_pretrained(base, dtype=dtype)
    group = {"targets": ["Linear"], "weights": weights}
    settings = QuantizationConfig(config_groups={"all": group}, ignore=["lm_head"])
    apply_quantization_config(model, settings)
    torch.manual_seed(0)
    for name, tensor in model.state_dict().items():
        if name.endswith("weight_scale"):
            tensor.uniform_(0.5, 1.0).div_(2 ** (weights["num_bits"] - 1))
        elif name.endswith("weight_zero_point") and not weights.get("symmetric", True):
            tensor.random_(-3, 3)
    compressor = ModelCompressor.from_pretrained_model(model, quantization_format=stored_as)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)


@torch.inference_mode()
def assert_matches(jobs, folder, plain):
    result = jobs.run([{"text": "Is there a cat?"}], model=folder, prompt="{text}", max_tokens=1)
    tokens = torch.tensor([result.trace(0).prompt])
    expected = plain(tokens).logits[0, -1]
    assert (result.first_logits(0) - expected).abs().max() < TOLERANCE
    rows = [{"text": "Is there a cat?"}]
    result = jobs.run(rows, model=folder, prompt="{text}", max_tokens=1, backend="transformers")
    assert (result.first_logits(0) - expected).abs().max() < TOLERANCE


def test_fp8_in_blocks(jobs, checkpoint, tmp_path, caplog):
    fp8(checkpoint("qwen2"), tmp_path / "m", [8, 16])
    assert_matches(jobs, tmp_path / "m", AUTO.from_pretrained(tmp_path / "m", dtype=torch.float32))
    assert "about 0.2 MB of memory in bfloat16 or float16, and 0.4 MB in float32" in caplog.text


@pytest.mark.parametrize(
    "form",
    [
        ([20, 32], "weight_scale_inv", None),
        ([999, 999], "weight_scale", ()),
        ([999, 999], "weight_scale_inv", (1,)),
        ([1, 999], "weight_scale", (-1, 1)),
        ([1, 999], "weight_scale", (-1,)),
    ],
)
def test_other_forms_of_fp8(jobs, checkpoint, tmp_path, form):
    """transformers reads only some of these, so it is given the weights that they stand for."""
    plain = AUTO.from_pretrained(checkpoint("llama"))
    plain.load_state_dict(fp8(checkpoint("llama"), tmp_path / "m", *form))
    assert_matches(jobs, tmp_path / "m", plain)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    "form",
    [
        ("float-quantized", {**FP8, "strategy": "tensor"}),
        ("float-quantized", {**FP8, "strategy": "channel"}, torch.bfloat16),
        ("float-quantized", {**FP8, "strategy": "block", "block_structure": [8, 16]}),
        ("int-quantized", {"num_bits": 8, "strategy": "channel", "symmetric": False}),
        ("pack-quantized", {"num_bits": 8, "strategy": "channel"}),
        ("pack-quantized", {"num_bits": 4, "group_size": 16}, torch.bfloat16),
        ("pack-quantized", {"num_bits": 4, "group_size": 16, "symmetric": False}),
    ],
)
def test_compressed_tensors(jobs, checkpoint, tmp_path, form):
    compressed(checkpoint("llama"), tmp_path / "m", *form)
    dequantised = transformers.CompressedTensorsConfig(dequantize=True)
    plain = AUTO.from_pretrained(
        tmp_path / "m", dtype=torch.float32, quantization_config=dequantised
    )
    assert_matches(jobs, tmp_path / "m", plain)


@torch.inference_mode()
def test_a_vision_model(jobs, checkpoint, tmp_path):
    base = checkpoint("qwen2_5_vl")
    fp8(base, tmp_path / "m", [8, 16])
    result = jobs.run([{"image": photo(0), "question": "What?"}], model=tmp_path / "m")
    plain = model_class(base).from_pretrained(tmp_path / "m", dtype=torch.float32)
    expected = plain(**reference(base).inputs(chat_of(photo(0), "What?"))).logits[0, -1]
    assert (result.first_logits(0) - expected).abs().max() < TOLERANCE
    answer, _ = reference(tmp_path / "m").answer(chat_of(photo(0), "What?"), 5)
    assert result.column("response") == [answer]


def test_with_an_adapter(jobs, checkpoint, tmp_path):
    exact = fp8(checkpoint("llama"), tmp_path / "m", [8, 16])
    floats = shutil.copytree(checkpoint("llama"), tmp_path / "floats")
    safetensors.torch.save_file(exact, floats / "model.safetensors")
    tuned = train(floats, tmp_path / "lora", target_modules=["q_proj"])
    assert_matches_peft(jobs, tmp_path / "m", tmp_path / "lora", tuned)


def test_transformers_may_not_invent_a_missing_weight(checkpoint, tmp_path):
    folder = shutil.copytree(checkpoint("llama"), tmp_path / "m")
    tensors = safetensors.torch.load_file(checkpoint("llama") / "model.safetensors")
    del tensors["model.norm.weight"]
    safetensors.torch.save_file(tensors, folder / "model.safetensors")
    with pytest.raises(JobError, match=r"lacks 1 of the weights .* model\.norm\.weight"):
        load(AUTO, find_checkpoint(str(folder)))


def test_a_weight_without_its_scale_is_refused(jobs, checkpoint, tmp_path):
    fp8(checkpoint("llama"), tmp_path / "m", [8, 16], scale_name="factor")
    with pytest.raises(JobError, match=r"q_proj\.weight is quantised, but has no scale"):
        jobs.run([{"text": "Hello"}], model=tmp_path / "m", prompt="{text}")


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"quant_method": "awq", "bits": 4}, "with awq, and a package is missing.*gptqmodel"),
        ({"quant_method": "homemade"}, "with homemade, which transformers doesn't know"),
    ],
)
def test_other_methods_are_left_to_transformers(checkpoint, tmp_path, settings, cause):
    folder = with_settings(shutil.copytree(checkpoint("llama"), tmp_path / "m"), settings)
    found = find_checkpoint(str(folder))
    assert found.engine_obstacle() == f"it is quantised with {settings['quant_method']}"
    with pytest.raises(JobError, match=cause):
        load(AUTO, found)
