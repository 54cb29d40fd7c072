"""Load mutated model files and exercise those that load. Each call must succeed or raise a deliberate Boscage error.

    python -m support.fuzzer --seconds 600              # from tests/
    python -m support.fuzzer --seconds 60 --converters  # the files of LightGBM and XGBoost

The case number is the random seed: `--first 17 --cases 1` reproduces case 17. A crash or a timeout prints the stack and
leaves the input file, named after the case number, in the directory that is printed on the first line.
"""

import argparse
import faulthandler
import hashlib
import io
import json
import re
import shutil
import signal
import sys
import tempfile
import time
import traceback
import warnings
import zipfile
from collections import Counter
from collections.abc import Callable, Iterator
from dis import opmap
from itertools import takewhile
from pathlib import Path
from random import Random
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse
from support.fuzzer_samples import generate_converter_inputs, generate_model_file_inputs
from support.model_files import CHECKSUM_LENGTH, read_manifest_and_arrays, to_npy_bytes, write_raw_model_file
from support.mutations import mutate_bytes, mutate_document

import boscage

MAX_MEMORY_BYTES = 2 * 2**30
CASE_TIMEOUT_SECONDS = 60  # CPU time, which may include the compilation of a kernel
LARGE_BATCH_ROWS = 1100
BYTE_MUTATION_PROBABILITY = 0.1  # for the text and JSON files of LightGBM and XGBoost
PACKAGE_DIRECTORY = str(Path(boscage.__file__).parent)

METHODS_WITH_INPUT = (
    *("predict", "predict_proba", "decision_function", "decide", "transform", "apply", "decision_path"),
    *("shap_values", "top_reasons", "predict_interval", "staged_predict"),
)
METHODS_WITHOUT_INPUT = ("summary", "export_text", "get_depth", "get_feature_names_out", "__repr__", "_repr_html_")


def iterate_api_calls(model, X, output_path):
    """Yield a function without arguments for each operation that a user can perform on a loaded model."""
    if not hasattr(model, "predict"):  # a checkpoint, or a component of a model
        return
    row_indices = np.arange(LARGE_BATCH_ROWS) % X.shape[0]
    large_batch = X.iloc[row_indices] if hasattr(X, "iloc") else X[row_indices]
    yield from (lambda rows=rows: model.predict(rows) for rows in (X[:1], large_batch))
    if isinstance(X, np.ndarray):
        yield lambda: model.predict(scipy.sparse.csr_array(X))
    for method_names, arguments in (METHODS_WITH_INPUT, [X]), (METHODS_WITHOUT_INPUT, []):
        for name in method_names:
            if hasattr(type(model), name):
                yield lambda name=name, arguments=arguments: getattr(model, name, lambda *_: None)(*arguments)
    for name in dir(type(model)):
        # `estimators_samples_` allocates memory for as many training rows as the file declares.
        if re.fullmatch("[a-z].*_", name) and name != "estimators_samples_":
            yield lambda name=name: getattr(model, name, None)
    yield lambda: boscage.to_onnx(model)
    yield lambda: model.save(output_path)


def is_deliberate_error(error):
    """Return whether `error` comes from a `raise` statement in Boscage, or is annotated with the member that failed."""
    innermost = error.__traceback__
    while innermost.tb_next:
        innermost = innermost.tb_next
    code = innermost.tb_frame.f_code
    if isinstance(error.__cause__ or error, MemoryError) or "index is out of bounds" in str(error):
        return False
    if re.search("Member .* failed to", " ".join([str(error), *getattr(error, "__notes__", ())])):
        return True
    is_raise_statement = code.co_code[innermost.tb_lasti] == opmap["RAISE_VARARGS"]
    return code.co_filename.startswith(PACKAGE_DIRECTORY) and is_raise_statement


def parse_model_file(content):
    """Return the manifest of a model file, with each array and each parsed skops payload substituted for its index."""
    manifest, arrays = read_manifest_and_arrays(io.BytesIO(content))

    def inline_arrays(node):
        match node:
            case {"array": int(index)} | {"scalar": int(index)}:
                return dict.fromkeys(node, arrays[index])
            case {"foreign": [int(index), nested_models]}:
                return {"foreign": [parse_skops_payload(zipfile.ZipFile(io.BytesIO(arrays[index]))), nested_models]}
        return node

    return json.loads(json.dumps(manifest), object_hook=inline_arrays)


def parse_skops_payload(archive):
    def inline_arrays(node):
        return node | {"file": np.load(archive.open(node["file"]))} if "file" in node else node

    return json.loads(archive.read("schema.json"), object_hook=inline_arrays)


def extract_arrays(node, arrays, format_index=int):
    """Invert `parse_model_file`: append the arrays in `node` to `arrays`, and return JSON that refers to them."""
    match node:
        case np.ndarray():
            arrays.append(node)
            return format_index(len(arrays) - 1)
        case {"foreign": [dict(skops_schema), nested_models]}:
            payload = np.frombuffer(build_skops_payload(skops_schema), np.uint8)
            return {"foreign": extract_arrays([payload, nested_models], arrays, format_index)}
        case dict():
            return {key: extract_arrays(value, arrays, format_index) for key, value in node.items()}
        case list():
            return [extract_arrays(item, arrays, format_index) for item in node]
    return node


def build_skops_payload(skops_schema):
    stream = io.BytesIO()
    arrays = []
    with zipfile.ZipFile(stream, "w") as archive:
        archive.writestr("schema.json", json.dumps(extract_arrays(skops_schema, arrays, str)))
        for index, array in enumerate(arrays):
            archive.writestr(str(index), to_npy_bytes(array))
    return stream.getvalue()


def write_model_file(path, document, rng):
    """Write `document`. In 12% of cases, also mutate the packed layout or the bytes of the arrays, JSON or ZIP."""
    arrays = []
    manifest = extract_arrays(document, arrays)
    draw = rng.random()
    npy_entries = [to_npy_bytes(array) for array in arrays[: rng.choice([0, 0, 3])]]
    packed_layout = [[index, array.dtype.str, list(array.shape)] for index, array in enumerate(arrays)]
    packed_layout = packed_layout[len(npy_entries) :]
    packed = b"".join(array.tobytes() for array in arrays[len(npy_entries) :])
    if packed_layout and draw < 0.03:
        packed_layout = mutate_document(packed_layout, packed_layout, rng)
    manifest_json = json.dumps(manifest | {"packed": packed_layout})
    if 0.03 < draw < 0.07:
        if npy_entries:
            npy_entries[0] = mutate_bytes(npy_entries[0], rng)
        packed = mutate_bytes(packed, rng)
    if 0.07 < draw < 0.09:
        manifest_json = mutate_bytes(manifest_json.encode(), rng).decode(errors="replace")
    write_raw_model_file(path, manifest_json, npy_entries, packed=packed)
    if 0.09 < draw < 0.12:
        body = mutate_bytes(path.read_bytes()[:-CHECKSUM_LENGTH], rng)
        path.write_bytes(body + hashlib.sha256(body).hexdigest().encode())


def parse_lightgbm_text(content):
    """Return a `[key, tokens]` pair for each `key=value` line."""
    return [[key, value.split(" ")] for key, _, value in (line.partition("=") for line in content.decode().split("\n"))]


def write_lightgbm_text(path, document, rng):
    def join_nested(node, separators):
        if not (isinstance(node, list) and separators):
            return str(node)
        return separators[0].join(join_nested(item, separators[1:]) for item in node)

    text = re.sub("(?m)=$", "", join_nested(document, "\n= "))
    write_mutated_bytes(path, text.encode(errors="replace"), rng, BYTE_MUTATION_PROBABILITY)


def write_xgboost_json(path, document, rng):
    write_mutated_bytes(path, json.dumps(document).encode(), rng, BYTE_MUTATION_PROBABILITY)


def write_mutated_bytes(path, content, rng, mutation_probability=1):
    path.write_bytes(mutate_bytes(content, rng) if rng.random() < mutation_probability else content)


class FileFormat(NamedTuple):
    parse: Callable[[bytes], Any]
    write: Callable[[Path, Any, Random], None]


FORMATS_BY_SUFFIX = {
    ".boscage": FileFormat(parse_model_file, write_model_file),
    ".txt": FileFormat(parse_lightgbm_text, write_lightgbm_text),
    ".json": FileFormat(json.loads, write_xgboost_json),
    ".ubj": FileFormat(bytes, write_mutated_bytes),
}


def run_case(seed_input, path):
    """Load and exercise the file at `path`. Return the unexpected errors, and whether the file was accepted."""
    try:
        model = seed_input.load(path)
    except Exception as error:
        is_expected = isinstance(error, ValueError) and is_deliberate_error(error)
        return [] if is_expected else [error], False
    errors = []
    # An index error in a compiled task cannot propagate, so it reaches only this hook.
    sys.unraisablehook = lambda unraisable: errors.append(unraisable.exc_value)
    for api_call in iterate_api_calls(model, seed_input.X, path.with_name("saved")):
        try:
            result = api_call()
            if isinstance(result, Iterator):
                list(result)
        except Exception as error:
            if not is_deliberate_error(error):
                errors.append(error)
    return errors, True


def format_error_location(error):
    """Return the three innermost Boscage frames of the traceback of `error`."""
    frames = traceback.extract_tb(error.__traceback__)
    package_frames = [frame for frame in frames if frame.filename.startswith(PACKAGE_DIRECTORY)]
    return " < ".join(f"{Path(frame.filename).name}:{frame.lineno}" for frame in reversed(package_frames[-3:]))


def run_cases(seed_inputs, case_numbers, work_directory):
    """Return the counts of all, accepted and failed cases. Print the first failure at each distinct location."""
    documents = [FORMATS_BY_SUFFIX[item.path.suffix].parse(item.path.read_bytes()) for item in seed_inputs]
    counts = Counter()
    reported_locations = set()
    for case_number in case_numbers:
        rng = Random(case_number)
        seed_input = seed_inputs[case_number % len(seed_inputs)]
        document = documents[case_number % len(seed_inputs)]
        mutation_count = 0 if isinstance(document, bytes) else rng.choice([0, 1, 1, 1, 1, 1, 1, 2, 2, 3])
        for _ in range(mutation_count):
            if document:
                document = mutate_document(document, rng.choice(documents), rng)
        path = work_directory / f"{case_number}{seed_input.path.suffix}"
        FORMATS_BY_SUFFIX[path.suffix].write(path, document, rng)
        signal.setitimer(signal.ITIMER_PROF, CASE_TIMEOUT_SECONDS)
        errors, is_accepted = run_case(seed_input, path)
        counts.update(cases=1, accepted=is_accepted, failed=bool(errors))
        if not errors:
            path.unlink(missing_ok=True)
            continue
        location = format_error_location(errors[0])
        if location not in reported_locations:
            print(f"case {case_number} of {seed_input.path.stem}: {ascii(errors[0])[:150]} at {location}", flush=True)
            reported_locations.add(location)
    return counts


def main():
    import resource  # unavailable on Windows

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--seconds", type=float, default=np.inf)
    parser.add_argument("--cases", type=int, default=10**12)
    parser.add_argument("--first", type=int, default=0)
    parser.add_argument("--converters", action="store_true")
    options = parser.parse_args()
    work_directory = Path(tempfile.mkdtemp(prefix="boscage-fuzzing-"))
    print(work_directory, flush=True)
    warnings.simplefilter("ignore")
    generate_inputs = generate_converter_inputs if options.converters else generate_model_file_inputs
    seed_inputs = list(generate_inputs(work_directory))
    resource.setrlimit(resource.RLIMIT_DATA, (MAX_MEMORY_BYTES, MAX_MEMORY_BYTES))
    faulthandler.enable()
    faulthandler.register(signal.SIGPROF, chain=True)
    deadline = time.monotonic() + options.seconds
    case_numbers = takewhile(lambda _: time.monotonic() < deadline, range(options.first, options.first + options.cases))
    counts = run_cases(seed_inputs, case_numbers, work_directory)
    print(json.dumps(counts))
    if counts["failed"]:
        sys.exit(1)
    shutil.rmtree(work_directory)


if __name__ == "__main__":
    main()
