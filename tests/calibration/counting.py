"""What is INT8 in a finished graph, counted with none of calibration's own code."""

from math import prod

from edgeattn.graph.editing import array, dims, made_by, multiply_adds, operand, operands


def scale_of(value):
    dequantizer = made_by(value, "DequantizeLinear")
    return dequantizer and array(operand(dequantizer, 1))


def is_int8(node):
    return node.op_type == "Conv" and all(scale_of(value) is not None for value in operands(node)[:2])


def int8_share(model):
    return sum(map(multiply_adds, filter(is_int8, model.graph))) / sum(map(multiply_adds, model.graph))


def int8_outputs(model):
    sizes = {node: prod(dims(node.outputs[0])) for node in model.graph if node.op_type == "Conv"}
    return sum(size for node, size in sizes.items() if is_int8(node)) / sum(sizes.values())
