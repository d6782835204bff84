"""The options that select where a model runs."""

from typing import Annotated, Literal

from typer import Option

DeviceOption = Annotated[
    Literal["auto", "cpu", "cuda"], Option(help="auto uses a GPU if one passes a self-test.")
]
BackendOption = Annotated[Literal["onnx", "torch"], Option(help="The library that runs the model.")]
