"""A builder for ONNX graphs, in which a tensor is identified by its name.

Only operators and types that runtimes have supported since ONNX 1.11 (2022) are used. For float64, that excludes
`IsNaN`, `Floor` and the keys of a `LabelEncoder`.
"""

from collections.abc import Iterable
from typing import Any

import numpy as np
import onnx
from numpy.typing import DTypeLike, NDArray
from onnx import helper, numpy_helper

ML_DOMAIN = "ai.onnx.ml"
_OPSET_VERSIONS = {"": 13, ML_DOMAIN: 3}  # the first ML opset in which trees have float64 thresholds
_IR_VERSION = 8


class GraphBuilder:
    """An ONNX model under construction. Its methods take and return tensor names."""

    def __init__(self, input_names: Iterable[str]) -> None:
        """Create an empty graph, and reserve `input_names` so that no generated name collides with them."""
        self._used_names = set(input_names)
        self._model = helper.make_model(
            helper.make_graph([], "boscage", [], []),
            ir_version=_IR_VERSION,
            opset_imports=[helper.make_opsetid(domain, version) for domain, version in _OPSET_VERSIONS.items()],
            producer_name="boscage",
        )

    def add_input(self, name: str, dtype: DTypeLike, n_columns: int) -> str:
        """Declare an input of shape `(rows, n_columns)`."""
        self._model.graph.input.append(helper.make_tensor_value_info(name, _to_onnx_dtype(dtype), ["rows", n_columns]))
        return name

    def add_output(self, name: str, tensor: str, dtype: DTypeLike, *row_shape: int) -> None:
        """Declare `tensor` as an output of shape `(rows, *row_shape)`."""
        name = self._reserve_name(name)
        self._model.graph.node.append(helper.make_node("Identity", [tensor], [name]))
        value_info = helper.make_tensor_value_info(name, _to_onnx_dtype(dtype), ["rows", *row_shape])
        self._model.graph.output.append(value_info)

    def add_node(self, operator: str, *inputs: Any, **attributes: Any) -> str:
        """Add a node with one output, and return that output.

        An input is a tensor name or a constant. A Python float becomes a float64 constant, and an int an int64 one.
        """
        return self.add_multi_output_node(1, operator, *inputs, **attributes)[0]

    def add_multi_output_node(
        self, n_outputs: int, operator: str, *inputs: Any, domain: str = "", **attributes: Any
    ) -> list[str]:
        """Add a node like `add_node`, and return its `n_outputs` outputs. A list attribute must contain bytes."""
        input_names = [value if isinstance(value, str) else self._add_constant(np.asarray(value)) for value in inputs]
        output_names = [self._reserve_name(f"{operator}_{len(self._used_names)}") for _ in range(n_outputs)]
        node = self._model.graph.node.add(op_type=operator, domain=domain, input=input_names, output=output_names)
        for name, value in attributes.items():
            # The first two branches bypass `make_attribute`, which is slow for millions of elements.
            if isinstance(value, np.ndarray) and value.dtype.kind != "f":
                node.attribute.add(name=name, type=onnx.AttributeProto.INTS, ints=value.astype(np.int64).tolist())
            elif isinstance(value, list):
                node.attribute.add(name=name, type=onnx.AttributeProto.STRINGS, strings=value)
            else:
                onnx_value = numpy_helper.from_array(value) if isinstance(value, np.ndarray) else value
                node.attribute.append(helper.make_attribute(name, onnx_value))
        return output_names

    def add_cast(self, tensor: str, dtype: DTypeLike) -> str:
        return self.add_node("Cast", tensor, to=_to_onnx_dtype(dtype))

    def select_columns(self, matrix: str, indices: Iterable[int]) -> str:
        return self.add_node("Gather", matrix, np.array(list(indices), np.int64), axis=1)

    def add_binary_search(self, sorted_keys: NDArray[np.float64], values: str) -> str:
        """Return, for each value, the index of the last key that is at most the value, or 0 if there is none."""
        n_steps = max(len(sorted_keys) - 1, 1).bit_length()
        padded_keys = self._add_constant(
            np.pad(sorted_keys, (0, 2**n_steps - len(sorted_keys)), constant_values=np.nan)
        )
        indices = self._add_constant(np.array(0))
        for step in reversed(range(n_steps)):
            candidates = self.add_node("Add", indices, 2**step)
            is_at_most_value = self.add_node("LessOrEqual", self.add_node("Gather", padded_keys, candidates), values)
            indices = self.add_node("Where", is_at_most_value, candidates, indices)
        return indices

    def build_model(self, doc_string: str) -> onnx.ModelProto:
        """Remove the nodes and constants on which no output depends, and return the model."""
        graph = self._model.graph
        live_tensors = {output.name for output in graph.output}
        for index in reversed(range(len(graph.node))):
            if live_tensors.isdisjoint(graph.node[index].output):
                del graph.node[index]
            else:
                live_tensors.update(graph.node[index].input)
        for index in reversed(range(len(graph.initializer))):
            if graph.initializer[index].name not in live_tensors:
                del graph.initializer[index]
        self._model.doc_string = doc_string
        return self._model

    def _add_constant(self, array: NDArray[Any]) -> str:
        name = self._reserve_name(f"constant_{len(self._used_names)}")
        self._model.graph.initializer.append(numpy_helper.from_array(array, name))
        return name

    def _reserve_name(self, name: str) -> str:
        """Append underscores to `name` until it is unique, and reserve the result."""
        while name in self._used_names:
            name += "_"
        self._used_names.add(name)
        return name


def _to_onnx_dtype(dtype: DTypeLike) -> int:
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
