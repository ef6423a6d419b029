"""Tiny random checkpoints, built offline, whose logits react to every part of their input."""

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

CORPUS = [
    "User: Assistant: System: You check photos. Describe this image in detail.\n\n",
    "Is there a cat in the image? Compare them, and say what moves in this video.\n\nFrame from",
    "You are provided the following series of frames from a video. seconds> user assistant\n\n\n",
]
TEXT = {
    "hidden_size": 48,
    "intermediate_size": 96,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 1024,
}
SMOLVLM_TEMPLATE = (
    "<|im_start|>{% for m in messages %}{{ m.role | capitalize }}:"
    "{% if m.content[0].type != 'image' %} {% endif %}"
    "{% for p in m.content %}{{ p.text if p.type == 'text' else '<' + p.type + '>' }}{% endfor %}"
    "<end_of_utterance>{{ '\\n' }}{% endfor %}Assistant:"
)


def make_tokenizer(specials, **named):
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=380, initial_alphabet=alphabet, show_progress=False)
    backend.train_from_iterator(CORPUS, trainer)
    backend.add_special_tokens(specials)
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **named)


def save_sensitive(model, folder, seed=0, gain=1.5):
    """With the default initialisation, a wrong image or position would barely move a logit."""
    generator = torch.Generator().manual_seed(seed)
    embeddings = {id(m.weight) for m in model.modules() if isinstance(m, torch.nn.Embedding)}
    for name, parameter in model.named_parameters():
        noise = torch.randn(parameter.shape, generator=generator)
        if id(parameter) in embeddings:
            parameter.data = noise * 0.1
        elif parameter.ndim > 1:
            parameter.data = noise * gain / parameter[0].numel() ** 0.5
        else:
            parameter.data = noise * 0.2 + (1 if name.endswith("weight") else 0)
    model.save_pretrained(folder)
    return folder


def smolvlm(folder, seed=0):
    grid = [f"<row_{row}_col_{col}>" for row in range(1, 7) for col in range(1, 7)]
    marks = ["<|im_start|>", "<|im_end|>", "<fake_token_around_image>", "<global-img>", *grid]
    tokenizer = make_tokenizer(
        [*marks, "<image>", "<end_of_utterance>"],
        eos_token="<end_of_utterance>",
        pad_token="<|im_end|>",
    )
    tile = {"longest_edge": 32}
    transformers.SmolVLMProcessor(
        transformers.SmolVLMImageProcessor(size={"longest_edge": 64}, max_image_size=tile),
        tokenizer,
        transformers.SmolVLMVideoProcessor(size=tile, max_image_size=tile, num_frames=8, fps=1),
        image_seq_len=4,
        chat_template=SMOLVLM_TEMPLATE,
    ).save_pretrained(folder)
    config = transformers.SmolVLMConfig(
        text_config={
            **TEXT,
            "model_type": "llama",
            "vocab_size": len(tokenizer),
            "rope_parameters": {"rope_type": "default", "rope_theta": 100.0},
        },
        vision_config={
            "hidden_size": 24,
            "intermediate_size": 48,
            "num_hidden_layers": 2,
            "num_attention_heads": 3,
            "image_size": 32,
            "patch_size": 8,
        },
        scale_factor=2,
        image_token_id=tokenizer.convert_tokens_to_ids("<image>"),
        pad_token_id=tokenizer.pad_token_id,
    )
    model = transformers.SmolVLMForConditionalGeneration(config)
    model.generation_config.eos_token_id = tokenizer.eos_token_id
    return save_sensitive(model, folder, seed)
