"""LoRAs that PEFT makes and saves, against PEFT's own forward pass."""

import json
import shutil

import peft
import pytest
import safetensors.torch
import torch
import transformers

from mmbatch import JobError
from mmbatch.models.checkpoint import find_checkpoint
from mmbatch.models.hardware import choose_placement
from mmbatch.models.nn.pretrained import load_pretrained
from tests.support.jobs import TOLERANCE, chat_of, questions, reference
from tests.support.media import melody, photo, wav

CPU = choose_placement("cpu", "float32")
TEXT_LAYERS = r".*text_model.*\.(q|v|down)_proj"
ROW = {"image": photo(0), "question": "Is there a cat?"}


def model_class(folder):
    config = json.loads((folder / "config.json").read_text())
    return getattr(transformers, config["architectures"][0])


def load(auto_class, found):
    return load_pretrained(auto_class, found.folder, found.adapter_folder, CPU)


def train(base, folder, new_tokens=0, **settings):
    """Saves an adapter with random values, and returns PEFT's model."""
    torch.manual_seed(0)
    model = model_class(base).from_pretrained(base)
    if new_tokens:
        model.resize_token_embeddings(model.config.vocab_size + new_tokens, mean_resizing=False)
    model = peft.get_peft_model(model, peft.LoraConfig(**{"r": 4, "lora_alpha": 6, **settings}))
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += 0.1 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    return model.eval()


@pytest.fixture
def adapter(smolvlm, tmp_path):
    """One of the decoder alone."""
    train(smolvlm, tmp_path / "lora", target_modules=TEXT_LAYERS)
    return tmp_path / "lora"


def edit_config(folder, **keys):
    file = folder / "adapter_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | keys))


def edit_tensors(folder, change):
    file = folder / "adapter_model.safetensors"
    safetensors.torch.save_file(change(safetensors.torch.load(file.read_bytes())), file)


@torch.inference_mode()
def assert_matches_peft(jobs, base, adapter, tuned):
    """In the engine, and in the model that transformers is given."""
    if find_checkpoint(str(base)).family.modalities:
        result = jobs.run([ROW], model=base, adapter=adapter, max_tokens=1)
        inputs = reference(base).inputs(chat_of(ROW["image"], ROW["question"]))
    else:
        rows = [{"question": ROW["question"]}]
        result = jobs.run(rows, model=base, adapter=adapter, prompt="{question}", max_tokens=1)
        inputs = reference(base).inputs(chat_of(ROW["question"]))
    expected = tuned(**inputs).logits[0, -1]
    untuned = reference(base).model(**inputs).logits[0, -1]
    assert (expected[: len(untuned)] - untuned).abs().max() > 0.01
    assert (result.first_logits(0) - expected).abs().max() < TOLERANCE
    loaded = load(model_class(base), find_checkpoint(str(base), adapter=str(adapter)))
    assert (loaded(**inputs).logits[0, -1] - expected).abs().max() < TOLERANCE


SOME = ["q_proj", "v_proj", "up_proj"]
PATTERNS = {"rank_pattern": {"v_proj": 2}, "alpha_pattern": {r"layers\.1\..*q_proj": 20}}
ENDS = ["embed_tokens", "lm_head"]


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("smolvlm", {"target_modules": "all-linear"}),
        ("smolvlm", {"target_modules": ["patch_embedding", "fc1", "proj"], "use_dora": True}),
        ("smolvlm", {"target_modules": SOME, "bias": "all", "modules_to_save": ["connector"]}),
        ("idefics3", {"target_modules": [*SOME, "lm_head"]}),
        ("qwen2_vl", {"target_modules": [*SOME, "qkv", "patch_embed.proj"]}),
        ("qwen2_5_vl", {"target_modules": "all-linear", **PATTERNS}),
        ("qwen3_vl", {"target_modules": "all-linear"}),
        ("llama", {"target_modules": SOME, "use_rslora": True, **PATTERNS}),
        ("llama", {"target_modules": [*SOME, *ENDS], "use_dora": True}),
        ("llama", {"target_modules": SOME, "fan_in_fan_out": True, "modules_to_save": ["norm"]}),
        ("llama", {"target_modules": SOME, "modules_to_save": ENDS, "new_tokens": 3}),
        # Qwen2's embeddings are tied.
        ("qwen2", {"target_modules": ["embed_tokens"]}),
        ("qwen2", {"target_modules": ["embed_tokens"], "new_tokens": 3}),
        ("qwen2", {"target_modules": ["embed_tokens"], "ensure_weight_tying": True}),
        ("qwen2", {"target_modules": SOME, "new_tokens": 3}),
        ("qwen2", {"target_modules": SOME, "modules_to_save": ["lm_head"]}),
        ("qwen2", {"target_modules": SOME, "modules_to_save": ["embed_tokens"]}),
        (
            "qwen2",
            {"target_modules": SOME, "modules_to_save": ENDS[:1], "ensure_weight_tying": True},
        ),
    ],
)
def test_logits(jobs, checkpoint, tmp_path, family, settings):
    tuned = train(checkpoint(family), tmp_path / "lora", **settings)
    assert_matches_peft(jobs, checkpoint(family), tmp_path / "lora", tuned)


def test_whisper(jobs, checkpoint, tmp_path):
    base = checkpoint("whisper")
    tuned = train(base, tmp_path, target_modules=["k_proj", "v_proj", "proj_out"])
    rows = [{"audio": wav(melody(1, 1.0))}]
    job = {"prompt": "{audio}", "audio": {"language": "en"}, "max_tokens": 1}
    result = jobs.run(rows, model=base, adapter=tmp_path, **job)
    features = reference(base).processor(melody(1, 1.0), sampling_rate=16_000, return_tensors="pt")
    start = torch.tensor([result.trace(0).prompt])
    expected = tuned(**features, decoder_input_ids=start).logits[0, -1]
    allowed = result.first_logits(0).isfinite()
    assert (result.first_logits(0) - expected)[allowed].abs().max() < TOLERANCE


def test_phi4(jobs, checkpoint, tmp_path):
    """Text alone takes none of the model's own adapters."""
    base = checkpoint("phi4")
    tuned = train(base, tmp_path, target_modules=["qkv_proj"])
    result = jobs.run([{"text": "Hello"}], model=base, adapter=tmp_path, prompt="{text}")
    expected = tuned(input_ids=torch.tensor([result.trace(0).prompt])).logits[0, -1]
    assert (result.first_logits(0) - expected).abs().max() < TOLERANCE


def test_transposed_layers(tmp_path):
    config = transformers.GPT2Config(n_embd=16, n_layer=1, n_head=2, vocab_size=50)
    transformers.GPT2LMHeadModel(config).save_pretrained(tmp_path / "base")
    settings = {"target_modules": ["c_attn", "c_proj"], "fan_in_fan_out": True, "use_dora": True}
    tuned = train(tmp_path / "base", tmp_path / "lora", **settings)
    auto = transformers.AutoModelForCausalLM
    loaded = load_pretrained(auto, tmp_path / "base", tmp_path / "lora", CPU)
    tokens = torch.arange(8)[None]
    assert (loaded(tokens).logits - tuned(tokens).logits).abs().max() < 1e-5


def test_older_names(jobs, checkpoint, tmp_path):
    base = checkpoint("qwen2_vl")
    tuned = train(base, tmp_path, target_modules=["q_proj", "qkv"], use_dora=True)

    def older(name):
        name = name.replace("model.language_model.", "model.").replace("model.visual.", "visual.")
        return name.removesuffix(".weight") + ".default.weight"

    edit_tensors(tmp_path, lambda tensors: {older(name): tensors[name] for name in tensors})
    assert_matches_peft(jobs, base, tmp_path, tuned)


def test_a_decoder_adapter_shares_embeddings_but_no_answers(jobs, smolvlm, adapter, tmp_path):
    base = jobs.run(questions(2, 1), output=tmp_path / "out")
    transformers.AutoProcessor.from_pretrained(smolvlm).save_pretrained(adapter)
    tuned = jobs.run(questions(2, 1), adapter=adapter)
    assert (tuned.report["store_hits"], tuned.report["media_encoded"]) == (2, 0)
    assert not set(base.column("request_hash")) & set(tuned.column("request_hash"))
    with pytest.raises(JobError, match=r"settings:\n  adapter: it was added"):
        jobs.run(questions(2, 1), output=tmp_path / "out", adapter=adapter)


def test_an_encoder_adapter_has_its_own_embeddings(jobs, smolvlm, tmp_path):
    train(smolvlm, tmp_path / "lora", target_modules=["modality_projection.proj"])
    jobs.run([ROW])
    assert jobs.run([ROW], adapter=tmp_path / "lora").report["media_encoded"] == 1


def test_the_model_may_be_the_adapter(jobs, smolvlm, adapter):
    shutil.copy(smolvlm / "config.json", adapter)
    named = jobs.run([ROW], adapter=adapter)
    assert jobs.run([ROW], model=adapter).rows == named.rows
    with pytest.raises(JobError, match="is an adapter too"):
        jobs.run([ROW], model=adapter, adapter=adapter)
    edit_config(adapter, base_model_name_or_path="/gone/model")
    with pytest.raises(JobError, match="base model, /gone/model, can't be used"):
        jobs.run([ROW], model=adapter)


def test_its_own_template_and_processor_apply(jobs, smolvlm, adapter):
    before = jobs.run([ROW], adapter=adapter)
    processor = transformers.AutoProcessor.from_pretrained(smolvlm)
    template = processor.chat_template.replace("Assistant:", "Answer:")
    (adapter / "chat_template.json").write_text(json.dumps({"chat_template": template}))
    after = jobs.run([ROW], adapter=adapter)
    assert processor.decode(after.trace(0).prompt).endswith("Answer:")
    assert after.column("request_hash") != before.column("request_hash")
    processor.image_processor.do_image_splitting = False
    processor.image_processor.save_pretrained(adapter)
    unsplit = jobs.run([ROW], adapter=adapter)
    assert unsplit.trace(0).prompt.count(processor.image_token_id) == 4


def test_its_own_tokens_apply(jobs, checkpoint, tmp_path):
    base = checkpoint("llama")
    tokenizer = transformers.AutoTokenizer.from_pretrained(base)
    tokenizer.add_tokens(["zebra"])
    train(base, tmp_path, target_modules=SOME)
    tokenizer.save_pretrained(tmp_path)
    result = jobs.run([{"text": "zebra"}], model=base, adapter=tmp_path, prompt="{text}")
    assert len(tokenizer) - 1 in result.trace(0).prompt


def test_an_adapter_beside_whole_weights_is_not_applied_unasked(smolvlm, adapter, caplog):
    shutil.copytree(smolvlm, adapter, dirs_exist_ok=True)
    loaded = load(transformers.AutoModelForImageTextToText, find_checkpoint(str(adapter)))
    assert "only if `adapter` names it" in caplog.text
    assert loaded.state_dict().keys() == reference(smolvlm).model.state_dict().keys()


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"peft_type": "IA3"}, "peft_type: IA3"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights: pissa"),
        ({"layer_replication": [[0, 2]]}, "layer_replication"),
        ({"alora_invocation_tokens": [5]}, "alora_invocation_tokens"),
        ({"use_qalora": True}, "use_qalora"),
        ({"use_dora": True}, "calls for .*lora_magnitude_vector"),
        ({"r": 8}, "the rank 8"),
        ({"alpha_pattern": {"(": 1}}, "`alpha_pattern` is wrong"),
    ],
)
def test_what_cannot_be_applied_is_refused(jobs, adapter, keys, cause):
    edit_config(adapter, **keys)
    with pytest.raises(JobError, match=cause):
        jobs.run([ROW], adapter=adapter)


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("score.weight", "score.weight has no place"),
        ("model.vision_model.post_layernorm.weight", "post_layernorm.weight don't fit"),
        ("model.text_model.layers.0.mlp.up_proj.lora_A.weight", "calls for lora_A, lora_B"),
    ],
)
def test_every_tensor_must_be_used(jobs, adapter, name, cause):
    edit_tensors(adapter, lambda tensors: tensors | {f"base_model.model.{name}": torch.ones(4)})
    with pytest.raises(JobError, match=cause):
        jobs.run([ROW], adapter=adapter)


def test_the_transformers_back_end_applies_it(jobs, adapter):
    engine = jobs.run([ROW], adapter=adapter)
    plain = jobs.run([ROW], adapter=adapter, backend="transformers")
    untuned = jobs.run([ROW], backend="transformers")
    assert (plain.first_logits(0) - engine.first_logits(0)).abs().max() < TOLERANCE
    assert (plain.first_logits(0) - untuned.first_logits(0)).abs().max() > 0.01
