"""Implement `boscage convert`: import a LightGBM or XGBoost model file, and export models to ONNX."""

from pathlib import Path
from typing import Annotated, Any

import typer

import boscage
from boscage.cli.options import ReadFlags, expand_option_groups, load_model, validate_output_path
from boscage.cli.output import print_notices, print_result
from boscage.utils.formatting import format_count

_ZIP_SIGNATURE = b"PK"  # a Boscage model file is a ZIP archive


@expand_option_groups
def run_convert(
    model_path: Annotated[Path, typer.Argument(metavar="FILE", help="A model saved by LightGBM, XGBoost or Boscage.")],
    output: Annotated[
        Path | None,
        typer.Option(
            "--output",
            "-o",
            metavar="OUT",
            help="A model file, or an .onnx file.",
            show_default="FILE.boscage, or for a Boscage model FILE.onnx",
        ),
    ] = None,
    reference_path: Annotated[
        Path | None,
        typer.Option("--like", metavar="TABLE", help="The training rows, for names and categories that FILE lacks."),
    ] = None,
    missing_number: Annotated[
        float | None, typer.Option(metavar="NUMBER", help="What XGBoost was told to take for a missing value.")
    ] = None,
    *,
    read_flags: ReadFlags,
) -> None:
    """Turn a LightGBM or XGBoost model into a Boscage model, or any of the three into ONNX."""
    with model_path.open("rb") as model_file:
        is_native = model_file.read(len(_ZIP_SIGNATURE)) == _ZIP_SIGNATURE
    output = output or Path(model_path.stem + (".onnx" if is_native else ".boscage"))
    is_onnx_output = output.suffix.lower() == ".onnx"
    input_paths = [model_path, reference_path] if reference_path else [model_path]
    validate_output_path(output, *input_paths)
    if is_native and not is_onnx_output:
        raise ValueError(f"{model_path} is a Boscage model already. To export it, give -o a name that ends in .onnx.")
    if is_native and (reference_path or missing_number is not None):
        raise ValueError(
            f"--like and --missing-number are for other libraries' models, and {model_path} is Boscage's own."
        )
    if not reference_path and read_flags != ReadFlags():
        raise typer.BadParameter("The options for reading a table are for that of --like.")
    if is_native:
        model = load_model(model_path)
    else:
        reference_frame = _read_reference_frame(reference_path, read_flags) if reference_path else None
        model = _import_model(model_path, reference_frame, missing_number)
    if is_onnx_output:
        _export_onnx(model, output)
    else:
        model.save(output)
    print_result(f"Saved {output}")


def _read_reference_frame(path: Path, read_flags: ReadFlags) -> Any:
    from boscage.io import TableReader

    reader = TableReader(path, read_flags.to_read_options())
    frame = reader.read_frame()
    print_notices(reader.notices)
    return frame


def _import_model(path: Path, reference_frame: Any, missing_number: float | None) -> Any:
    """Convert another library's model file and print a one-line description of the model."""
    model = boscage.convert(path, like=reference_frame, missing=missing_number)
    estimator_type = "classifier" if isinstance(model, boscage.ConvertedClassifier) else "regressor"
    trees = format_count(model.trees_.n_trees, "tree")
    columns = format_count(model.n_features_in_, "column")
    print_result(f"Read {model.source_}'s {estimator_type} of {trees} on {columns}")
    return model


def _export_onnx(model: Any, output: Path) -> None:
    from boscage.utils.atomic_write import write_atomically

    try:
        onnx_model = boscage.to_onnx(model)
    except TypeError as error:  # an unsupported estimator, which is a user error here
        raise ValueError(str(error)) from None
    with write_atomically(output) as temporary_path:
        temporary_path.write_bytes(onnx_model.SerializeToString())
