"""Dicts of arrays and lists of records: the shapes that JSON, .pt and .npz files share."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from approxkl.io.columns import Column, Table, column_of, is_list, refuse_pickles, table_of
from approxkl.io.fields import NAMES, Fields, NoRollouts

_CHUNK = 1_000_000  # tokens
_SIDES = ("policy", "reference", "sampler")


def read_document(document: Any, fields: Fields) -> Iterator[Table]:
    document = _flattened({"": document}).get("", document)  # rows may be keyed by their numbers
    if isinstance(document, list | tuple):
        yield from read_records(((f"record {i}", one) for i, one in enumerate(document)), fields)
        return
    if not isinstance(document, Mapping):
        raise NoRollouts("it holds no named fields: save a dict with logprob and ref_logprob")
    flat = _without_none(_flattened(document))
    if is_list(flat.get("columns")) and is_list(flat.get("data")):  # pandas' orient="split"
        flat = {"data": [dict(zip(flat["columns"], row, strict=True)) for row in flat["data"]]}
    nested = {
        name: fields.recognised(_flattened(value[0]), _SIDES)
        for name, value in flat.items()
        if isinstance(value, list) and value and _is_record(value[0])
    }
    most = max(nested.values(), default=0)
    if most <= fields.recognised(flat, _SIDES):
        if not is_list(flat[policy := fields.pick(flat)["policy"]]):
            raise NoRollouts(f"{policy} is a single value, not a list of log-probs")
        yield read_arrays(flat.__getitem__, fields)
        return
    first, *others = (name for name, count in nested.items() if count == most)
    if others:
        raise ValueError(f"both {first} and {others[0]} hold rollouts: save each in its own file")
    shared = {name: value for name, value in flat.items() if not is_list(value)}
    yield from read_document([shared | r if _is_record(r) else r for r in flat[first]], fields)


def read_arrays(load: Callable[[str], Any], fields: Fields) -> Table:
    """Read fields whose first axis is the rows. A single value stands for every row."""
    rows = 0

    def read(role: str, name: str) -> Column:
        nonlocal rows
        refuse_pickles(name, [data := load(name)])
        if role == "policy":
            if not is_list(data):
                raise ValueError(f"{name} is a single value, not a list of log-probs")
            rows = len(data)
        return column_of(role, name, data if is_list(data) else [data] * rows, "row {}".format)

    return table_of(fields, read)


def read_records(records: Iterable[tuple[str, Any]], fields: Fields) -> Iterator[Table]:
    """Read records that each hold a token, a sequence or a batch, given with their places."""
    rows: list[dict[str, Any]] = []
    places: list[str] = []
    size, seen = 0, set[str]()

    def read(role: str, name: str) -> Column:
        return column_of(role, name, [row[name] for row in rows], places.__getitem__)

    for place, record in records:
        if not _is_record(record):
            kind = ValueError if fields.used else NoRollouts
            raise kind(f"{place} has no named fields: save logprob and ref_logprob in each")
        flat = _flattened(record)
        if _holds_lists(flat, fields):  # else None is a token's missing value, not a field's
            flat = _without_none(flat)
        is_first, used = not fields.used, fields.used or fields.pick(flat)
        if not flat.keys() <= seen:
            for role in NAMES:
                if fields.recognised(flat, [role]) > fields.recognised([*seen] or flat, [role]):
                    extra = ", ".join(name for name in flat if name not in seen)
                    fields.set_aside(role, f"{place} has {extra}, which the first record lacks")
            seen |= flat.keys()
        for role in [role for role, name in used.items() if name not in flat]:
            fields.set_aside(role, f"{place} lacks {used[role]}, which the first record has")
        policy = flat[used["policy"]]
        is_batch = is_list(policy) and len(policy) and is_list(policy[0])
        if is_batch and is_first and len(policy) > 1 and _may_be_one_sequence(flat, used):
            raise ValueError(
                f"{used['policy']} at {place} has shape ({len(policy)}, 1): drop the last axis if "
                "it is one sequence, or add a list of groups if each token is its own"
            )
        for row in _sequences_of(flat, fields, len(policy), place) if is_batch else [flat]:
            rows.append({name: row[name] for name in used.values()})
            places.append(place)
            size += 10 + (len(row[used["policy"]]) if is_list(policy) else 0)
        if size > _CHUNK:
            yield table_of(fields, read)
            rows, places, size = [], [], 0
    if rows:
        yield table_of(fields, read)


def _may_be_one_sequence(batch: dict[str, Any], used: dict[str, str]) -> bool:
    has_labels = any(is_list(batch[used[role]]) for role in ("group", "sequence") if role in used)
    return not has_labels and all(is_list(row) and len(row) == 1 for row in batch[used["policy"]])


def _sequences_of(
    batch: dict[str, Any], fields: Fields, count: int, place: str
) -> list[dict[str, Any]]:
    columns = {}
    for role, name in list(fields.used.items()):
        column = batch[name] if is_list(batch[name]) else [batch[name]]
        if len(column) == count or not is_list(batch[name]) or (role, len(column)) == ("step", 1):
            columns[name] = column if len(column) == count else [column[0]] * count
        else:
            fields.set_aside(role, f"{name} has {len(column)} rows at {place}, not {count}")
    return [{name: column[row] for name, column in columns.items()} for row in range(count)]


def _holds_lists(record: dict[str, Any], fields: Fields) -> bool:
    if fields.used:
        return is_list(record.get(fields.used["policy"]))
    return bool(fields.recognised([name for name in record if is_list(record[name])], _SIDES))


def _without_none(record: dict[str, Any]) -> dict[str, Any]:
    """Trainers set a field that they have no use for to None."""
    return {name: value for name, value in record.items() if value is not None}


def _is_record(value: Any) -> bool:
    return isinstance(value, dict)


def _flattened(record: Mapping[Any, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in record.items():
        if not _is_record(value):
            flat[f"{prefix}{key}"] = value
        elif value and all(str(row).isdigit() for row in value):  # a column, as pandas saves it
            flat[f"{prefix}{key}"] = [value[row] for row in sorted(value, key=int)]
        else:
            flat |= _flattened(value, f"{prefix}{key}.")
    return flat
