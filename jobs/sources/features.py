"""The column types that the `datasets` library notes in an Arrow schema."""

import json
from typing import Any

import pyarrow as pa

KEY = b"huggingface"
MEDIA_STRUCT = pa.struct({"bytes": pa.binary(), "path": pa.string()})


def features_of(schema: pa.Schema) -> dict[str, Any]:
    try:
        return dict(json.loads(schema.metadata[KEY])["info"]["features"])
    except (TypeError, LookupError, ValueError):
        return {}


def with_features(schema: pa.Schema, features: dict[str, Any]) -> pa.Schema:
    note = {KEY: json.dumps({"info": {"features": features}})}
    return schema.with_metadata(note) if features else schema.remove_metadata()


def media_feature(modality: str) -> dict[str, str]:
    return {"_type": modality.title()}


def declared_modality(schema: pa.Schema, name: str) -> str | None:
    try:
        feature = features_of(schema)[name]
        while isinstance(feature, list) or "feature" in feature:
            feature = feature[0] if isinstance(feature, list) else feature["feature"]
        return {"Image": "image", "Video": "video", "Audio": "audio"}[feature["_type"]]
    except (TypeError, LookupError):
        return None


def kept_schema(schema: pa.Schema, names: list[str], kinds: dict[str, str]) -> pa.Schema:
    """These columns, with each feature that says more than the column's Arrow type."""
    features = {
        name: media_feature(kinds[name])
        for name in names
        if kinds.get(name, "text") != "text" and schema.field(name).type == MEDIA_STRUCT
    }
    features |= {n: f for n, f in features_of(schema).items() if n in names and _says_more(f)}
    return with_features(pa.schema(map(schema.field, names)), features)


def _says_more(feature: Any) -> bool:
    if isinstance(feature, dict):
        plain = feature.get("_type") in (None, "Value", "List", "LargeList", "Sequence")
        return not plain or _says_more(list(feature.values()))
    return isinstance(feature, list) and any(map(_says_more, feature))
