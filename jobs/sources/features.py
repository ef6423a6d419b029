"""The column types that the `datasets` library notes in an Arrow schema."""

import json
from typing import Any

import pyarrow as pa

KEY = b"huggingface"
MEDIA_STRUCT = pa.struct({"bytes": pa.binary(), "path": pa.string()})
FEATURE_TYPES = {"image": "Image", "video": "Video", "audio": "Audio", "document": "Pdf"}


def features_of(schema: pa.Schema) -> dict[str, Any]:
    try:
        return dict(json.loads(schema.metadata[KEY])["info"]["features"])
    except (TypeError, LookupError, ValueError):
        return {}


def with_features(schema: pa.Schema, features: dict[str, Any]) -> pa.Schema:
    if not features:
        return schema.remove_metadata()
    return schema.with_metadata({KEY: json.dumps({"info": {"features": features}})})


def media_feature(modality: str) -> dict[str, str]:
    return {"_type": FEATURE_TYPES[modality]}


def declared_modality(schema: pa.Schema, name: str) -> str | None:
    try:
        feature = features_of(schema)[name]
        # A list has its elements' modality. `datasets` has two ways to write one.
        while isinstance(feature, list) or "feature" in feature:
            feature = feature[0] if isinstance(feature, list) else feature["feature"]
        return {name: modality for modality, name in FEATURE_TYPES.items()}[feature["_type"]]
    except (TypeError, LookupError):
        return None


def kept_schema(schema: pa.Schema, names: list[str], kinds: dict[str, str]) -> pa.Schema:
    """These columns, with each feature that says more than the column's Arrow type."""
    features: dict[str, Any] = {}
    for name in names:
        modality = kinds.get(name, "text")
        if modality in FEATURE_TYPES and schema.field(name).type == MEDIA_STRUCT:
            features[name] = media_feature(modality)
    for name, feature in features_of(schema).items():
        if name in names and _says_more(feature):
            features[name] = feature
    return with_features(pa.schema(map(schema.field, names)), features)


def _says_more(feature: Any) -> bool:
    if isinstance(feature, list):
        return any(map(_says_more, feature))
    if not isinstance(feature, dict):
        return False
    if feature.get("_type") not in (None, "Value", "List", "LargeList", "Sequence"):
        return True
    return any(map(_says_more, feature.values()))
