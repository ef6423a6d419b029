"""Phi-4-multimodal against transformers with each adapter merged into the weights."""

import functools
import json
import re
import shutil

import numpy as np
import pytest
import safetensors.torch
import torch
import transformers

from mmbatch.models.families.phi4 import family as phi4
from mmbatch.models.families.phi4.reference import see_whole_crops
from tests.support.jobs import TOLERANCE, chat_of, full_forward, reference
from tests.support.media import melody, photo, picture, wav
from tests.support.tiny import PHI4_LORA, PHI4_SHORT_CONTEXT

pytestmark = pytest.mark.usefixtures("no_fallback")
JOB = {
    "prompt": "Look: {images}{sounds}{question}",
    "media": {"images": "image", "sounds": "audio"},
}
CASES = [
    ([], [], "Just text."),
    ([], [(0, 1.0)], "What is said?"),
    ([], [(1, 3.0), (0, 1.0)], "Compare them."),
    ([], [(2, 0.01)], "And this?"),
    ([(0, (64, 30))], [], "What is it?"),
    ([(0, (64, 30))], [(0, 1.0)], "What is said?"),
    ([(1, (600, 300))], [], "A prompt in the long regime."),
]


@pytest.fixture(scope="module")
def model(checkpoint):
    return checkpoint("phi4")


def run(jobs, model, cases, **settings):
    rows = [
        {
            "images": [photo(*one) for one in images],
            "sounds": [wav(melody(*one)) for one in sounds],
            "question": text,
        }
        for images, sounds, text in cases
    ]
    return jobs.run(rows, model=model, **JOB | settings)


def lora(folder, name):
    return safetensors.torch.load_file(folder / f"{name}-lora" / "adapter_model.safetensors")


@functools.cache
def merged(folder, adapter):
    model = transformers.Phi4MultimodalForCausalLM.from_pretrained(folder).requires_grad_(False)
    see_whole_crops(model.model)
    tensors = lora(folder, adapter) if adapter else {}
    for name, down in tensors.items():
        if "lora_A" in name:
            scale = PHI4_LORA[adapter]["lora_alpha"] / PHI4_LORA[adapter]["r"]
            weight = model.get_parameter(name.replace("lora_A.", ""))
            weight += scale * tensors[name.replace("lora_A", "lora_B")] @ down
    # Padding beside a longer clip changes a clip's embeddings, so each is encoded alone.
    encoder = model.model.embed_tokens_extend.audio_embed.encoder
    alone = encoder.forward

    def one_by_one(features, mask):
        lengths = [features.shape[1]] if mask is None else mask.sum(1)
        clips = [
            alone(one[None, :length], None)[0]
            for one, length in zip(features, lengths, strict=True)
        ]
        return torch.nn.utils.rnn.pad_sequence(clips, batch_first=True)

    encoder.forward = one_by_one
    return model


def error(trace, folder, case):
    """Each step has a forward pass of its own, since its length picks the RoPE regime."""
    images, sounds, text = case
    samples = [melody(*one) for one in sounds]
    media = "<|endoftext10|>" * len(images) + "<|endoftext11|>" * len(sounds)
    inputs = reference(folder).processor(
        text=f"<|user|>Look: {media}{text}<|end|><|assistant|>",
        images=[picture(*one) for one in images] or None,
        audio=[np.pad(one, (0, max(0, 400 - len(one)))) for one in samples] or None,
        return_tensors="pt",
    )
    assert trace.prompt == inputs["input_ids"][0].tolist()
    plain = merged(folder, "vision" if images else "speech" if sounds else None)
    expected = [full_forward(plain, inputs, trace.output[:n])[-1] for n in range(len(trace.output))]
    return float((torch.stack(trace.logits) - torch.stack(expected)).abs().max())


@pytest.mark.parametrize(
    ("kernel_set", "engine"),
    [
        ("fast", {}),
        ("fast", {"batch_tokens": 100}),
        ("fast", {"prefix_cache": False, "batch_tokens": 8192}),
        ("portable", {"batch_tokens": 100}),
    ],
    indirect=["kernel_set"],
)
def test_logits(jobs, model, engine, kernel_set):
    result = run(jobs, model, CASES, engine=engine, max_tokens=3)
    assert result.column("error") == [None] * len(CASES)
    assert result.report["media_encoded"] == 5
    assert (
        sorted(result.column("prompt_tokens"))[-2]
        < PHI4_SHORT_CONTEXT
        < result.rows[-1]["prompt_tokens"]
    )
    for index, case in enumerate(CASES):
        assert error(result.trace(index), model, case) < TOLERANCE


def test_the_wrong_adapter_is_noticed(jobs, model, monkeypatch):
    monkeypatch.setattr(phi4, "adapter_for", lambda modalities: "speech")
    assert error(run(jobs, model, CASES[4:5], max_tokens=1).trace(0), model, CASES[4]) > 0.01


def test_a_row_that_crosses_the_longrope_limit(jobs, model):
    short = run(jobs, model, [([], [], "1")]).rows[0]["prompt_tokens"]
    cases = [([], [], "1" * (PHI4_SHORT_CONTEXT - short + n)) for n in (-2, -30, 1, 5)]
    result = run(jobs, model, cases, max_tokens=8)
    assert (result.rows[0]["prompt_tokens"], result.rows[0]["output_tokens"]) == (
        PHI4_SHORT_CONTEXT - 3,
        8,
    )
    for index, case in enumerate(cases):
        assert error(result.trace(index), model, case) < TOLERANCE
        assert (
            reference(model).answer(chat_of(f"Look: {case[2]}"), 8)[0]
            == result.rows[index]["response"]
        )


def test_adapters_and_regimes_share_no_blocks(jobs, model, tmp_path):
    engine = {"events": tmp_path / "events.jsonl", "block_tokens": 4}
    cases = [CASES[0], CASES[1], CASES[4], CASES[6]]
    report = run(jobs, model, cases, engine=engine).report
    events = [json.loads(line) for line in engine["events"].read_text().splitlines()]
    firsts = [event for event in events if event["tokens"] == events[0]["tokens"]]
    assert (
        len({event["block"] for event in firsts}) == len({event["parent"] for event in firsts}) == 4
    )
    assert report["prefill_tokens"] == report["prompt_tokens"]


def test_the_reference_for_verify_picks_the_adapter(jobs, model):
    chats = [
        chat_of("Look: ", *(photo(*i) for i in images), *(melody(*s) for s in sounds), text)
        for images, sounds, text in (CASES[1], CASES[5])
    ]
    answers = run(jobs, model, [CASES[1], CASES[5]]).column("response")
    assert answers == [reference(model).answer(chat, 5)[0] for chat in chats]


def test_other_adapter_weights_are_another_model(jobs, model, tmp_path):
    copy = shutil.copytree(model, tmp_path / "copy")
    (copy / "speech-lora" / "adapter_config.json").write_text('{"r": 6, "lora_alpha": 1}')
    hashes = [run(jobs, one, CASES[:1]).rows[0]["request_hash"] for one in (model, copy)]
    assert hashes[0] != hashes[1]


OFFICIAL_NAMES = {
    r"(feed_forward_\w+)\.gate_up_proj": r"\1.net.0.linear",
    r"(feed_forward_\w+)\.down_proj": r"\1.net.2",
    r"(encoders.*self_attn)\.o_proj": r"\1.linear_out",
    r"(encoders.*self_attn)\.([qkv])_proj": r"\1.linear_\2",
    r"img_projection_up": "img_projection.0",
    r"img_projection_down": "img_projection.2",
    r"global_img_feature_extensor": "glb_GN",
    r"sub_img_feature_extensor": "sub_GN",
    r"up_proj_for_(vision|speech)\w*": r"audio_projection.\1.0",
    r"down_proj_for_(vision|speech)\w*": r"audio_projection.\1.2",
    r"^(model\.layers.*_proj)\.weight": r"\1.base_layer.weight",
}


def official_layout(native, folder):
    folder.mkdir()
    tensors = {}
    for name, tensor in safetensors.torch.load_file(native / "model.safetensors").items():
        for pattern, replacement in OFFICIAL_NAMES.items():
            name = re.sub(pattern, replacement, name)
        tensors[name] = tensor
    for adapter in PHI4_LORA:
        tensors |= {
            k.replace(".weight", f".{adapter}.weight"): v for k, v in lora(native, adapter).items()
        }
    safetensors.torch.save_file(tensors, folder / "model.safetensors")
    config = json.loads((native / "config.json").read_text())
    audio, rope = config.pop("audio_config"), config.pop("rope_parameters")
    encoder = {"attention_dim": 16, "attention_heads": 2, "linear_units": 24, "num_blocks": 2}
    encoder |= {"depthwise_seperable_out_channel": 16, "ext_pw_out_channel": 16, "causal": True}
    encoder["nemo_conv_settings"] = {"conv_channels": 16}
    encoder["relative_attention_bias_args"] = {"t5_bias_max_distance": audio["bias_max_distance"]}
    classes = ("AutoConfig", "AutoModelForCausalLM", "AutoProcessor", "AutoTokenizer")
    remote = dict.fromkeys(classes, "remote.Code")
    config |= {
        "model_type": "phi4mm",
        "auto_map": remote,
        "audio_processor": {"config": encoder},
        "embd_layer": {
            "audio_embd_layer": {"downsample_rate": 1},
            "image_embd_layer": {"crop_size": 448},
        },
        "eos_token_id": config["eos_token_id"][0],
        "sliding_window": 262144,
        "rope_theta": rope["rope_theta"],
        "partial_rotary_factor": rope["partial_rotary_factor"],
        "rope_scaling": {
            "type": "longrope",
            **{key: rope[key] for key in ("short_factor", "long_factor")},
        },
        **{f"{name}_lora": settings for name, settings in PHI4_LORA.items()},
    }
    template = (native / "chat_template.jinja").read_text()
    for name, content in {
        "config": config,
        "preprocessor_config": {"auto_map": remote, "dynamic_hd": 2, "audio_compression_rate": 8},
        "tokenizer_config": {"tokenizer_class": "GPT2Tokenizer", "chat_template": template},
    }.items():
        (folder / f"{name}.json").write_text(json.dumps(content))
    shutil.copy(native / "tokenizer.json", folder)
    (folder / "remote.py").write_text("raise SystemExit('remote code ran')")
    return folder


def test_the_official_layout(jobs, model, tmp_path):
    official = official_layout(model, tmp_path / "official")
    result = run(jobs, official, CASES, max_tokens=2)
    assert result.column("error") == [None] * len(CASES)
    for index, case in enumerate(CASES):
        assert error(result.trace(index), model, case) < TOLERANCE
    assert phi4.OfficialPhi4(official, {}).end_tokens == phi4.Phi4(model, {}).end_tokens
