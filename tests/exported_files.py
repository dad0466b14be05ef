"""ONNX files, read and run without swinkit's wrappers."""

import re
from pathlib import Path

import onnx
import torch

from swinkit.inference.runtimes import import_optional

RUNTIMES = ("onnxruntime", "openvino")


def run_file(path, runtime):
    """A function from an input tensor to the list of output tensors."""
    if runtime == "openvino":
        compiled = (
            import_optional("openvino").Core().compile_model(str(path), "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
        )
        return lambda x: [torch.tensor(array) for array in compiled(x.numpy()).to_tuple()]
    session = import_optional("onnxruntime").InferenceSession(str(path), providers=["CPUExecutionProvider"])
    return lambda x: [torch.tensor(array) for array in session.run(None, {"image": x.numpy()})]


def element_types(file, op_type):
    """The types that the nodes of one kind compute in."""
    graph = onnx.shape_inference.infer_shapes(file).graph
    types = {value.name: value.type.tensor_type.elem_type for value in (*graph.value_info, *graph.output)}
    return {types[node.output[0]] for node in graph.node if node.op_type == op_type}


def recipe(task, model, image):
    """The program that docs/export.md gives for a task, such as "detector", on these files."""
    page = (Path(__file__).parents[1] / "docs" / "export.md").read_text(encoding="utf-8")
    blocks = dict(re.findall(r"^### A (\w+)\n.*?^```python\n(.*?)^```", page, re.M | re.S))
    shared, blocks["classifier"] = blocks["classifier"].split("# The rest differs by task.")
    return (shared + blocks[task]).replace("model.onnx", str(model)).replace("fox.jpg", str(image))


def run_recipe(task, model, image, min_score=0.5):
    """The program's variables once it has run."""
    exec(recipe(task, model, image).replace("min_score=0.5", f"min_score={min_score}"), variables := {})
    return variables
