"""What transformers can generate with, from its tables of model types. It needs no torch."""

import ast
import functools
import importlib.util
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple

from mmbatch.models.errors import JobError

IMAGE_TEXT = "MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES"
MULTIMODAL = "MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES"
SPEECH = "MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING_NAMES"
AUTO_CLASSES = {
    IMAGE_TEXT: "AutoModelForImageTextToText",
    MULTIMODAL: "AutoModelForMultimodalLM",
    "MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES": "AutoModelForSeq2SeqLM",
    SPEECH: "AutoModelForSpeechSeq2Seq",
    "MODEL_FOR_CAUSAL_LM_MAPPING_NAMES": "AutoModelForCausalLM",
}
GENERATING_NAMES = ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration")


class PlainType(NamedTuple):
    auto_class: str  # of transformers, that loads it
    modalities: tuple[str, ...]


def plain_type(config: dict[str, Any]) -> PlainType:
    """`config` is the model's config.json. Refuses a model that `generate` can't run."""
    table = _table_for(config)
    inner = config.get("thinker_config") or config
    modalities = []
    if table == IMAGE_TEXT or (table == MULTIMODAL and inner.get("vision_config")):
        modalities.append("image")
        takes_video = config["model_type"] in _table("VIDEO_PROCESSOR_MAPPING_NAMES")
        if takes_video or inner.get("video_token_id") or inner.get("video_token_index"):
            modalities.append("video")
    if table in (MULTIMODAL, SPEECH) or inner.get("audio_config"):
        modalities.append("audio")
    return PlainType(AUTO_CLASSES[table], tuple(modalities))


def _table_for(config: dict[str, Any]) -> str:
    model_type = config["model_type"]
    if model_type not in _table("CONFIG_MAPPING_NAMES"):
        cause = f"transformers {version('transformers')} does not know them"
        if config.get("auto_map"):
            cause = "they need remote code, which mmbatch never runs"
        raise JobError(
            f"Models of type '{model_type}' are not supported: {cause}. Use a version of the model "
            "in transformers' own format, or serve it and set `server`."
        )
    tables = [name for name in AUTO_CLASSES if model_type in _table(name)]
    architectures = config.get("architectures") or []
    for name in tables:
        if _table(name)[model_type] in architectures:
            return name
    if architectures:
        generates = any(name.endswith(GENERATING_NAMES) for name in architectures)
    else:  # BERT and its kin have a class that generates, but are not trained for it
        generates = model_type not in _table("MODEL_FOR_MASKED_LM_MAPPING_NAMES")
    if not (tables and generates):
        saved_as = f" as {architectures[0]}" if architectures else ""
        raise JobError(
            f"Models of type '{model_type}' are not supported{saved_as}: they generate no text."
        )
    return tables[0]


@functools.cache
def _table(name: str) -> dict[str, str]:
    """A class's name for each model type. Importing these tables would import torch."""
    classes = {}
    for pair in ast.walk(_assignments()[name]):
        if isinstance(pair, ast.Tuple) and isinstance(pair.elts[0], ast.Constant):
            classes[str(pair.elts[0].value)] = ast.unparse(pair.elts[-1]).strip("'")
    if name == "CONFIG_MAPPING_NAMES":  # a few types are added to it elsewhere
        for other in AUTO_CLASSES:
            classes |= _table(other)
    return classes


@functools.cache
def _assignments() -> dict[str, ast.expr]:
    package = importlib.util.find_spec("transformers")
    assert package and package.origin
    folder = Path(package.origin).parent / "models" / "auto"
    values = {}
    for file in ("auto_mappings.py", "modeling_auto.py"):
        for statement in ast.parse((folder / file).read_bytes()).body:
            if isinstance(statement, ast.Assign):
                values[ast.unparse(statement.targets[0])] = statement.value
    return values
