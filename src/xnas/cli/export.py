"""`xnas export`."""

from pathlib import Path

import xnas
from xnas.cli import options
from xnas.cli.output import show
from xnas.cli.source import Source, takes_model
from xnas.errors import XnasError
from xnas.io.files import check_writable
from xnas.report.text import literal


@takes_model
def export(
    source: Source,
    output: options.Output,
    as_json: options.AsJson = False,
) -> None:
    """Write a model as ONNX, for any batch size, and check it in ONNX Runtime."""
    check_writable(output)
    if output.resolve() in {Path(file).resolve() for file in (source.name, source.weights) if file}:
        raise XnasError(f"{output} is the model itself. Write the ONNX form to another file.")

    opened = source.open()
    xnas.export(opened.model, opened.example(), output)
    shape = list(opened.preprocessing.input_size)
    message = f"Wrote {output}, which takes (batch, {str(shape)[1:-1]}). ONNX Runtime agrees with PyTorch."
    show({"output": str(output), "input_size": shape}, literal(message), as_json)
