"""Every TensorRT and CUDA name in the package exists in each supported release. record.py lists those names."""

import ast
import json
from pathlib import Path

import pytest

import edgeattn

RECORDED = json.loads(Path(__file__).with_name("names.json").read_text())
RELEASES_OF = {name: set(releases.split()) for releases, names in RECORDED.items() for name in names.split()}
TENSORRT, CUDA = {"8.5", "10.3", "10.16", "11", "rtx"}, {"cuda12.6", "cuda13"}
CLASSES_OF_VARIABLE = {
    "builder": ["Builder"],
    "cache": ["IRuntimeCache", "ITimingCache"],
    "config": ["IBuilderConfig", "IRuntimeConfig"],
    "context": ["IExecutionContext"],
    "copy": ["CUDA_MEMCPY2D"],
    "engine": ["ICudaEngine"],
    "flags": ["NetworkDefinitionCreationFlag"],
    "layer": ["ILayer"],
    "network": ["INetworkDefinition"],
    "parser": ["OnnxParser"],
    "rtx_cache": ["IRuntimeCache"],
    "runtime": ["Runtime"],
    "tensor": ["ITensor"],
}
GUARDED = {
    "rtx": "ComputeCapability BuilderFlag.REQUIRE_USER_ALLOCATION IBuilderConfig.num_compute_capabilities "
    "IBuilderConfig.set_compute_capability ICudaEngine.create_runtime_config IRuntimeConfig.create_runtime_cache "
    "IRuntimeConfig.set_runtime_cache IRuntimeCache.deserialize IRuntimeCache.serialize "
    "IExecutionContext.is_stream_capturable",
    "8.5": "TacticSource.CUBLAS TacticSource.CUBLAS_LT TacticSource.CUDNN ICudaEngine.device_memory_size "
    "NetworkDefinitionCreationFlag.EXPLICIT_BATCH",
    "8.5 10.3 10.16": "BuilderFlag.FP16 BuilderFlag.INT8 BuilderFlag.PREFER_PRECISION_CONSTRAINTS ILayer.precision "
    "ILayer.set_output_type init_libnvinfer_plugins",
    "10.3 10.16 11 rtx": "IProgressMonitor IBuilderConfig.progress_monitor IBuilderConfig.builder_optimization_level "
    "NetworkDefinitionCreationFlag.STRONGLY_TYPED",
    "10.3 10.16 11 rtx lean": "ICudaEngine.device_memory_size_v2 IExecutionContext.set_aux_streams",
    "8.5 10.3 10.16 11 rtx": "TensorFormat TensorFormat.LINEAR",
}
"""Names that the code uses only after checking the release, under the releases in which it then uses them."""
ONLY_IN = {name: releases for releases, names in GUARDED.items() for name in names.split()}
BUILDS = ("engines/", "backends/tensorrt/gpu_letterbox.py", "backends/tensorrt/building.py")
"""Everything else has to work with the lean runtime too. A `tensor` there is never TensorRT's."""


def dotted(node):
    if isinstance(node, ast.Attribute):
        return [*dotted(node.value), node.attr]
    return [node.id if isinstance(node, ast.Name) else "?"]


def names_used(source, ours=frozenset()):
    """For each use, its line and the names it may stand for. Modules and objects are known by their variables."""
    tree = ast.parse(source)
    arguments = {node.func: len(node.args) for node in ast.walk(tree) if isinstance(node, ast.Call)}
    for node in ast.walk(tree):
        if not isinstance(node, ast.Attribute) or node.attr.startswith("_"):
            continue
        *_, outer, owner, name = ["?", *(part.lstrip("_") for part in dotted(node))]
        if owner == "driver" and name.startswith("cu"):
            yield node.lineno, [f"{name}/{arguments.get(node, 1)}"]  # what is only passed along frees one handle
        elif owner == "trt" or (owner == "driver" and name.startswith("CU")):
            yield node.lineno, [name]
        elif outer == "trt" or (outer == "driver" and owner.startswith("CU")):
            yield node.lineno, [f"{owner}.{name}"]
        elif owner in CLASSES_OF_VARIABLE:
            choices = [f"{kind}.{name}" for kind in CLASSES_OF_VARIABLE[owner]]
            known = [choice for choice in choices if choice in RELEASES_OF]
            if known or name not in ours:
                yield node.lineno, known or choices


def missing(choices, lean=False):
    name = choices[0]
    needed = CUDA if name.startswith(("cu", "CU")) else TENSORRT | ({"lean"} if lean else set())
    needed = set(ONLY_IN[name].split()) if name in ONLY_IN else needed
    return needed.difference(*(RELEASES_OF.get(choice, ()) for choice in choices))


@pytest.fixture(scope="module")
def uses():
    root = Path(edgeattn.__file__).parent
    sources = {path.relative_to(root).as_posix(): path.read_text() for path in sorted(root.rglob("*.py"))}
    # Our own classes, and arrays, go by some of the same variable names.
    ours = {"nbytes", "shape", "dtype"}
    for node in (node for text in sources.values() for node in ast.walk(ast.parse(text))):
        if isinstance(node, ast.FunctionDef):
            ours.add(node.name)
        elif isinstance(node, ast.AnnAssign):
            ours.add(dotted(node.target)[-1])
        elif isinstance(node, ast.Attribute) and dotted(node)[:-1] == ["self"]:
            ours.add(node.attr)
    relevant = {path: text for path, text in sources.items() if "trt" in text or "driver." in text}
    return [(path, line, choices) for path, text in relevant.items() for line, choices in names_used(text, ours)]


def test_every_name_exists_in_every_supported_release(uses):
    faults = [
        f"{path}:{line}: {choices[0]} is not in {sorted(absent)}"
        for path, line, choices in uses
        if (absent := missing(choices, lean=not path.startswith(BUILDS) and not choices[0].startswith("ITensor.")))
    ]
    assert not faults, "Check the release before using these, and say so in GUARDED:\n" + "\n".join(faults)


def test_the_search_finds_the_packages_calls_and_no_exception_is_stale(uses):
    found = {choices[0] for _, _, choices in uses}
    assert {"cuGraphInstantiate/2", "IExecutionContext.execute_async_v3", "OnnxParser.parse", *ONLY_IN} <= found


@pytest.mark.parametrize(
    "source, absent",
    [
        ("engine.num_bindings", TENSORRT - {"8.5"}),
        ("self._context.execute_async_v4(stream)", TENSORRT),
        ("target.trt.BuilderFlag.STRICT_TYPES", TENSORRT - {"8.5"}),
        ("driver.cuCtxCreate(0, device)", {"cuda13"}),
    ],
)
def test_a_wrong_name_is_caught(source, absent):
    assert set().union(*(missing(choices) for _, choices in names_used(source))) == absent
