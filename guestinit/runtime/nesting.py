"""The limit on how deep a document from outside may nest."""

MOST_DEPTH = 32
TOO_DEEP = f"nested deeper than the limit of {MOST_DEPTH}"


def is_too_deep(document: object) -> bool:
    level = [document] if isinstance(document, (list, dict)) else []
    for _ in range(MOST_DEPTH):
        members = (each.values() if isinstance(each, dict) else each for each in level)
        level = [item for items in members for item in items if isinstance(item, (list, dict))]
    return bool(level)
