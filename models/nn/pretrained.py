"""Loads a whole model in transformers, with the weights that the engine would read."""

from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.pytorch_utils import Conv1D
from transformers.quantizers.auto import AUTO_QUANTIZER_MAPPING

from mmbatch.models.errors import JobError
from mmbatch.models.hardware import Placement
from mmbatch.models.nn.files import quantisation
from mmbatch.models.nn.files.adapter import ADAPTER_CONFIG
from mmbatch.models.nn.merge import AdapterMerge
from mmbatch.models.nn.stored import StoredTensors

# A config.json may name kernels on the hub, which are remote code too.
NO_HUB_KERNELS = {"attn_implementation": None, "experts_implementation": None}


def load_pretrained(
    model_class: Any, folder: Path, adapter: Path | None, placement: Placement
) -> Any:
    """`model_class` is a model's class, or an auto class. No remote code runs."""
    if quantisation.obstacle(folder):
        return _left_quantised(model_class, folder, placement)
    # Where PEFT is installed, transformers would apply an adapter that lies beside the weights.
    if quantisation.settings_of(folder) or (folder / ADAPTER_CONFIG).exists():
        model = _from_tensors(model_class, folder, placement)
    else:
        model = _load(model_class, folder, dtype=placement.dtype)
    if adapter:
        _merge(model, adapter)
    return model.to(placement.device)


def _load(model_class: Any, folder: Path | None, **options: Any) -> Any:
    model, loading = model_class.from_pretrained(
        folder,
        trust_remote_code=False,
        use_safetensors=True,
        output_loading_info=True,
        **NO_HUB_KERNELS,
        **options,
    )
    missing = sorted(loading["missing_keys"])
    if missing:  # transformers has filled them with random numbers
        raise JobError(
            f"The model lacks {len(missing)} of the weights of {type(model).__name__}, such as "
            f"{missing[0]}. Use a version of it in transformers' own format."
        )
    return model


def _left_quantised(model_class: Any, folder: Path, placement: Placement) -> Any:
    settings = quantisation.settings_of(folder)
    cause = f"The model can't be loaded: {quantisation.obstacle(folder)}"
    try:
        # transformers would pass over a method that it doesn't know, and misread the weights.
        is_bitsandbytes = settings.get("load_in_4bit") or settings.get("load_in_8bit")
        if not (is_bitsandbytes or settings.get("quant_method") in AUTO_QUANTIZER_MAPPING):
            raise JobError(f"{cause}, which transformers doesn't know. Use its float version.")
        return _load(model_class, folder, dtype=placement.dtype, device_map=placement.device)
    except ImportError as error:
        raise JobError(f"{cause}, and a package is missing. {error}") from error


def _from_tensors(model_class: Any, folder: Path, placement: Placement) -> Any:
    config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    for section in (config, config.get_text_config()):
        for key in quantisation.CONFIG_KEYS:
            vars(section).pop(key, None)
    if not issubclass(model_class, transformers.PreTrainedModel):
        with torch.device("meta"):  # an auto class loads no tensors but a folder's
            empty = model_class.from_config(config, trust_remote_code=False, **NO_HUB_KERNELS)
        model_class = type(empty)
        config = empty.config
    stored = StoredTensors(folder)
    tensors = {}
    for name in sorted(stored.names):
        tensor = stored[name]
        tensors[name] = tensor.to(placement.dtype) if tensor.is_floating_point() else tensor
    model = _load(model_class, None, config=config, state_dict=tensors, dtype=placement.dtype)
    if (folder / "generation_config.json").exists():
        model.generation_config = transformers.GenerationConfig.from_pretrained(folder)
    return model


def _merge(model: Any, adapter: Path) -> None:
    tensors = model.state_dict()
    ends = [model.get_input_embeddings(), model.get_output_embeddings()]
    vocabulary = []
    transposed = set()
    for name, module in model.named_modules():
        if any(module is end for end in ends):
            vocabulary.append(f"{name}.weight")
        if isinstance(module, Conv1D):
            transposed.add(f"{name}.weight")
    merge = AdapterMerge(
        adapter,
        {name: tuple(tensor.shape) for name, tensor in tensors.items()},
        vocabulary,
        tied=len({tensors[name].data_ptr() for name in vocabulary}) == 1,
        transposed=frozenset(transposed),
    )
    for name in merge.changed:
        path, _, attribute = name.rpartition(".")
        original = tensors.pop(name)
        merged = merge.apply(name, original).to(original.dtype)
        # A new parameter, so that a layer that was tied to this one stays as it is.
        parameter = torch.nn.Parameter(merged, requires_grad=False)
        setattr(model.get_submodule(path), attribute, parameter)
        if name in vocabulary:
            model.config.get_text_config().vocab_size = len(merged)
