"""Choosing the layers that are equalised or stay floating, by the harm that it spares for the traffic that it adds."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

import onnx_ir as ir

from edgeattn.calibration.equalising import Gains, choose_gains
from edgeattn.calibration.histograms import Channels, Histogram
from edgeattn.calibration.layers import Layer, int8_convs
from edgeattn.calibration.placement import Placement, place, stranded
from edgeattn.calibration.ranges import expected_harm
from edgeattn.calibration.traffic import Traffic, cost_of_converting, count_traffic, size, written_by
from edgeattn.graph.editing import attribute, multiply_adds, name_of, operand
from edgeattn.graph.network import Network

LEAST_INT8, _LEAST_WHEN_HARMED = 0.8, 0.4
"""The share of the convolutions' output values that stays INT8, and that while the harm left is `_HARMFUL`."""
_HARMLESS, _HARMFUL = 0.001, 0.005
"""Expected harms: one too small to show in AP, and one that costs some tenths of a point."""
_LEAST_SPARED = 0.015
"""A change must spare this share of the harm, and as much again as the share that it adds to the traffic."""


def _floating(layer: Layer, reason: str) -> Layer:
    return replace(layer, reason=reason, equalised=False)


class Plan:
    def __init__(
        self,
        network: Network,
        floating: Mapping[str, str],
        everything: Placement,
        scales: Mapping[str, float],
        histograms: Mapping[str, Histogram],
        channels: Mapping[str, Channels],
    ) -> None:
        """`everything` has all convolutions in INT8 but the `floating` ones, and `scales` are for that."""
        deployed = network.complete().graph
        work, computed = sum(map(multiply_adds, deployed)), {node.name for node in deployed}
        self._trunk, self._batch = network.trunk, network.info.batch
        self._convs = [node for node in network.trunk.graph if node.op_type == "Conv" and node.name in computed]
        self._inputs = {name_of(conv): operand(conv) for conv in self._convs}
        depthwise = (conv for conv in self._convs if attribute(conv, "group", 1) > 1)
        self._depthwise_maker = {name_of(written_by(conv, everything)): name_of(conv) for conv in depthwise}
        self._cost = count_traffic(self._convs, everything, (), self._batch)[0].cost
        harms = {name: expected_harm(histograms[name], scales[name]) for name in everything.inputs}
        self._harm, outputs = sum(harms.values()), sum(size(conv.outputs[0]) for conv in self._convs)

        def layer(convs: Sequence[ir.Node], harm: float | None, reason: str = "") -> Layer:
            shares = sum(map(multiply_adds, convs)) / work, sum(size(conv.outputs[0]) for conv in convs) / outputs
            return Layer(tuple(map(name_of, convs)), *shares, harm, reason)

        self._layers: list[Layer] = []
        self._gains: dict[str, Gains] = {}
        self._spared: dict[str, float] = {}
        for name in sorted(harms, key=lambda name: -harms[name]):
            own = [conv for conv in self._convs if conv.name in everything.convs and operand(conv).name == name]
            self._layers.append(layer(own, harms[name] / self._harm))
            if (name,) in everything.groups and set((tensor := operand(own[0])).consumers()) == set(own):
                self._gains[name], left = choose_gains(tensor, histograms[name], channels[name], scales[name])
                self._spared[name] = (harms[name] - left) / self._harm
        self._layers += [layer([conv], None, floating[name_of(conv)]) for conv in self._convs if conv.name in floating]

    def _input(self, layer: Layer) -> str:
        return name_of(self._inputs[layer.convs[0]])

    def gains(self, layers: Sequence[Layer]) -> dict[str, Gains]:
        return {name: self._gains[name] for name in (self._input(layer) for layer in layers if layer.equalised)}

    def _count(self, layers: Sequence[Layer]) -> tuple[Traffic, set[str]]:
        return count_traffic(self._convs, place(self._trunk, int8_convs(layers)), self.gains(layers), self._batch)

    def traffic(self, layers: Sequence[Layer]) -> Traffic:
        return self._count(layers)[0]

    def without(self, layers: Sequence[Layer], given_up: Collection[Layer], reason: str) -> list[Layer]:
        """With `given_up` floating, and the depthwise layers that feed them."""
        layers = [_floating(x, reason) if x in given_up else x for x in layers]
        alone = stranded(self._trunk, int8_convs(layers))
        return [_floating(x, "feeds a float layer") if alone.issuperset(x.convs) else x for x in layers]

    def _left(self, layers: Sequence[Layer]) -> float:
        """The share of the harm that remains."""
        return sum((x.harm or 0) - (self._spared[self._input(x)] if x.equalised else 0) for x in layers if x.int8)

    def _equalised(self, layers: Sequence[Layer]) -> tuple[list[Layer], float]:
        """Wherever it pays; and the harm plus the traffic of the result, each as a share of what it was at first."""
        (traffic, converted), int8, chosen = self._count(layers), int8_convs(layers), []
        price = traffic.cost / self._cost + _LEAST_SPARED * sum(layer.reason == "sensitive" for layer in layers)
        for layer in layers:
            name, tensor = self._input(layer), self._inputs[layer.convs[0]]
            # It adds no traffic to a tensor that is converted in any case.
            own = _LEAST_SPARED + (name not in converted) * cost_of_converting(tensor, self._batch) / self._cost
            strands = self._depthwise_maker.get(name) in int8
            pays = layer.int8 and not strands and self._spared.get(name, 0) >= own
            chosen.append(replace(layer, equalised=True) if pays else layer)
            price += pays * own
        return chosen, self._left(chosen) + price

    def default(self) -> list[Layer]:
        """Every layer, most harmed first. One at a time, the layer whose floating pays best is given up."""
        layers = self.without(self._layers, (), "")
        if self._harm <= _HARMLESS:
            return layers
        while (left := self._left(self._equalised(layers)[0]) * self._harm) > _HARMLESS:
            harmed = (layer for layer in layers if layer.int8 and (layer.harm or 0) >= _LEAST_SPARED / 3)
            options = (self.without(layers, [layer], "sensitive") for layer in harmed)
            least = LEAST_INT8 if left < _HARMFUL else _LEAST_WHEN_HARMED
            allowed = [option for option in options if sum(x.outputs for x in option if x.int8) >= least]
            if (best := min([layers, *allowed], key=lambda option: self._equalised(option)[1])) is layers:
                break
            layers = best
        return self._equalised(layers)[0]


def by_return(layers: Sequence[Layer]) -> list[Layer]:
    """The INT8 layers in the order in which to give them up: most harm for fewest output values first."""
    return sorted((x for x in layers if x.int8), key=lambda x: (x.equalised, -(x.harm or 0) / (x.outputs + 0.01)))
