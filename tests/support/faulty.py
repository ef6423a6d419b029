"""Checkpoints that overflow on some inputs, as real ones do in float16."""

import shutil

import safetensors.torch
import transformers


def with_faulty_token(model, folder, fault, text="~"):
    """A copy of the model, in which the embedding of this text's token holds the fault."""
    (token,) = transformers.AutoTokenizer.from_pretrained(model).encode(text)
    return with_fault(model, folder, "embed_tokens.weight", (token, 0), fault)


def with_fault(model, folder, name_ending, place, fault):
    shutil.copytree(model, folder)
    tensors = safetensors.torch.load_file(model / "model.safetensors")
    (name,) = [name for name in tensors if name.endswith(name_ending)]
    tensors[name][place] = fault
    safetensors.torch.save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder
