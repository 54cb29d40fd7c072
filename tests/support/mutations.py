"""Small random mutations of bytes and of *documents*, which are JSON values that may contain NumPy arrays."""

import copy
import pickle
from collections import defaultdict

import numpy as np

EDGE_INTEGERS = [0, 1, -1, 2, 255, 256, 2**15, 2**31 - 1, 2**31, -(2**31), 10**9, 2**63 - 1, -(2**63), 2**64]
EDGE_FLOATS = [0.5, -0.0, 5e-324, 1e-40, 1e39, 1.79e308, -1.79e308, np.inf, -np.inf, np.nan]
NON_NUMBERS = [None, True, False, "", "x", "\ud800", [], [[]], [0], [None], ["x"], {}, {"tuple": []}, {"dict": []}]
DTYPES = ["?", "i1", "u1", "i4", ">i4", "i8", "u8", "f2", "f4", "f8", ">f8", "c16", "U3", "S3"]


def collect_locations(document):
    """Return every `(container, key)` in `document`, grouped by key path.

    A key path omits list indices, so that a long list is selected no more often than a single value. The value of a
    `[name, value]` pair is keyed by that name.
    """
    locations = defaultdict(list)
    pending = [(document, ())]
    while pending:
        node, key_path = pending.pop()
        for key, name in _list_keys_and_names(node):
            child_path = (*key_path, name)
            locations[child_path].append((node, key))
            pending.append((node[key], child_path))
    return locations


def _list_keys_and_names(node):
    """Return the key of each child of `node`, and the name that represents that child in a key path."""
    if isinstance(node, dict):
        return [(key, key) for key in node]
    if not isinstance(node, list):
        return []
    if len(node) == 2 and isinstance(node[0], str):
        return [(0, None), (1, node[0])]
    return [(index, None) for index in range(len(node))]


def mutate_document(document, donor, rng):
    """Return a copy of `document` in which one value is deleted, duplicated, replaced or altered.

    A replacement is a value with a similar key path from `document` or `donor`. It is valid in isolation, but may be
    inconsistent with the rest of the document.
    """
    document = pickle.loads(pickle.dumps(document))
    locations = collect_locations(document)
    weights = [_get_mutation_weight(key_path, *group[0]) for key_path, group in locations.items()]
    (key_path,) = rng.choices(list(locations), weights)
    container, key = rng.choice(locations[key_path])
    draw = rng.random()
    if draw < 0.05:
        del container[key]
    elif draw < 0.1 and isinstance(container, list):
        container.insert(key, copy.deepcopy(container[key]))
    elif draw < 0.4:
        source_locations = collect_locations(rng.choice([document, donor])) or locations
        similar_paths = [path for path in source_locations if _get_path_suffix(path) == _get_path_suffix(key_path)]
        source_path = rng.choice(similar_paths or list(source_locations))
        source_container, source_key = rng.choice(source_locations[source_path])
        container[key] = copy.deepcopy(source_container[source_key])
    else:
        container[key] = _mutate_value(container[key], rng)
    return document


def _get_mutation_weight(key_path, container, key):
    """Select arrays more often than other values, and constructor parameters less often."""
    weight = 6 if isinstance(container[key], np.ndarray) else 1
    return weight - 0.8 if "parameters" in key_path else weight


def _get_path_suffix(key_path):
    """Return `key_path` from its last descriptive name onward."""
    start = max((index for index, name in enumerate(key_path) if name not in (None, "dict", "array")), default=0)
    return key_path[start:]


def _mutate_value(value, rng):
    if isinstance(value, np.ndarray):
        return _mutate_array(value, rng)
    if isinstance(value, str) and value.lstrip("-").isdecimal():
        return str(_mutate_value(int(value), rng))
    if isinstance(value, int | float) and rng.random() < 0.7:
        return rng.choice([value + 1, value - 1, -value, 2 * value, rng.choice(EDGE_INTEGERS)])
    return copy.deepcopy(rng.choice(rng.choice([EDGE_INTEGERS, EDGE_FLOATS, NON_NUMBERS, NON_NUMBERS])))


def _mutate_array(array, rng):
    """Return a copy of `array` with different values, a different dtype or a different shape."""
    is_numeric = array.dtype.kind in "biuf"
    if array.size and is_numeric and rng.random() < 0.6:
        values = array.flatten()
        edge_values = EDGE_INTEGERS[:-1]  # no NumPy integer holds 2**64
        if array.dtype.kind == "f":
            edge_values += EDGE_FLOATS
        index = rng.choice([0, -1, rng.randrange(values.size), rng.randrange(values.size), slice(None)])
        with np.errstate(all="ignore"):
            # The multiplication converts booleans, for which NumPy does not define subtraction.
            candidates = [
                np.array(rng.choice(edge_values)),
                values[index] + 1,
                values[index] * 1 - 1,
                rng.choice(values),
            ]
            values[index] = np.asarray(rng.choice(candidates)).astype(values.dtype)
        return values.reshape(array.shape)
    rows = np.atleast_1d(array)
    candidates = [rows[:0], rows[:1], rows[:-1], rows[1:], rows[::-1], rows.repeat(2, axis=rng.choice([0, -1]))]
    candidates += [rows.T, rows[None], rows[..., None], rows[..., :0], rows.ravel(), np.zeros((), rows.dtype)]
    if is_numeric and rng.random() < 0.3:
        with np.errstate(all="ignore"):
            return array.astype(rng.choice(DTYPES))
    return rng.choice(candidates).copy()


def mutate_bytes(content, rng):
    """Overwrite, delete or extend a few bytes, mostly near the ends, which hold the headers and the ZIP directory."""
    distance_from_end = int(rng.expovariate(1 / 100)) % max(len(content), 1)
    offset = rng.choice([distance_from_end, len(content) - distance_from_end, rng.randint(0, len(content))])
    size = rng.choice([1, 1, 2, 4, 8])
    source_offset = rng.randint(0, len(content))
    copied_bytes = content[source_offset : source_offset + size]
    patch = rng.choice([rng.randbytes(size), bytes(size), b"\xff" * size, b"9" * size, copied_bytes])
    return content[:offset] + rng.choice([patch, patch, patch, b"", 2 * patch]) + content[offset + size :]
