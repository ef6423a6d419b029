"""Follows a JSON Schema's `$ref`s. Through them, a short schema can stand for a huge one."""

from typing import Any

from mmbatch.models.errors import JobError

MOST_PARTS = 10_000
MOST_LEVELS = 100
ENUM_VALUES_PER_PART = 100
_KEYWORDS_WITH_A_SCHEMA = ("items", "additionalProperties")
_KEYWORDS_WITH_SCHEMAS = ("anyOf", "oneOf", "allOf", "prefixItems", "properties")


def check_expansion(schema: dict[str, Any]) -> None:
    """Refuses a schema that is too large or too deep once its references are written out."""
    _Expansion(schema).walk(schema, 0)


class _Expansion:
    """Counts parts. References that lead back to themselves are each followed only once."""

    def __init__(self, root: dict[str, Any]) -> None:
        self._root = root
        self._parts = 0
        self._path: list[str] = []
        self._recursive: set[str] = set()

    def walk(self, schema: Any, level: int) -> None:
        if not isinstance(schema, dict):
            return
        self._parts += 1
        if isinstance(schema.get("enum"), list):
            self._parts += len(schema["enum"]) // ENUM_VALUES_PER_PART
        if self._parts > MOST_PARTS:
            raise JobError(f"with every `$ref` written out, it has over {MOST_PARTS:,} parts")
        if level > MOST_LEVELS:
            raise JobError(f"with every `$ref` written out, it nests over {MOST_LEVELS} levels")
        for subschema in subschemas(schema):
            self.walk(subschema, level + 1)
        if isinstance(schema.get("$ref"), str):
            self._follow(schema["$ref"], level)

    def _follow(self, reference: str, level: int) -> None:
        if reference in self._path:
            self._recursive.update(self._path[self._path.index(reference) :])
        if reference in self._recursive:
            return
        try:
            target = resolve(reference, self._root)
        except (JobError, TypeError):  # whoever needs the target says what is wrong
            return
        self._path.append(reference)
        self.walk(target, level + 1)
        self._path.pop()


def subschemas(schema: dict[str, Any], *more_keywords: str) -> list[Any]:
    found = []
    for keyword, value in schema.items():
        if keyword in _KEYWORDS_WITH_A_SCHEMA:
            found.append(value)
        elif keyword in (*_KEYWORDS_WITH_SCHEMAS, *more_keywords):
            if isinstance(value, dict):
                found.extend(value.values())
            elif isinstance(value, list):
                found.extend(value)
    return found


def resolve(reference: str, root: Any) -> Any:
    """The registry has no way to retrieve a document, so nothing is ever fetched."""
    # Imported here, so that a job without references starts sooner.
    from referencing import Registry, Resource
    from referencing.exceptions import PointerToNowhere, Unresolvable

    resolver = Registry[Any]().resolver_with_root(Resource.opaque(root))
    try:
        return resolver.lookup(reference).contents
    except (PointerToNowhere, ValueError):
        raise JobError(f"it is not a valid JSON Schema ('{reference}' leads nowhere)") from None
    except Unresolvable:
        raise JobError(f"'{reference}' lies outside the schema; put it under $defs") from None
