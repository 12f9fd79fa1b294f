"""Gathers the typed nodes of a block into units.

Going backwards, a node joins the first unit that reads it, unless its gradient also comes from somewhere else.
"""

import math
from collections import Counter, defaultdict
from dataclasses import dataclass, field, replace

import torch

from ..builder import Builder, substituted, with_blocks
from ..derive.assembly import Setting, with_calls
from ..derive.residuals import free_in
from ..derive.reverse import flows, opened
from ..derive.scans import scan_unit
from ..derive.straight import straight_unit
from ..derive.trips import Trips, add_plain_loop
from ..effects import has_effect
from ..facts import asks_shape_or_type, name_of, stops_gradient
from ..graph import Block, Kind, Node, Value, used_in, uses, values_in
from ..typed.builder import SizeGuard, Untyped, is_tensor
from ..typed.nodes import Inlined, Known, Scan
from ..typed.operators import is_view
from ..units import Fused, Unit
from .control import Control
from .memory import Memory

# A larger one would take long to build, and gain little more.
MAX_NODES = 96
# Below this many elements an operator's time is all overhead, and a unit has as much as two of them.
_FEW_ELEMENTS = 4096


@dataclass(eq=False)
class _Cluster:
    position: tuple[int, int]
    # Last to first.
    nodes: list[Node]
    is_open: bool = False
    outputs: list[Value] = field(default_factory=list)
    # The outputs that have a gradient.
    roots: list[Value] = field(default_factory=list)


def _is_worthwhile(nodes: list[Node]) -> bool:
    steps = [node for node in opened(nodes) if not is_view(node)]
    is_large = any(math.prod(value.shape) >= _FEW_ELEMENTS for node in steps for value in values_in(node.args))
    return any(isinstance(node, Inlined) for node in nodes) or len(steps) >= (2 if is_large else 3)


def without_spare_copies(block: Block) -> None:
    """A stack that the loop has made needn't be copied for its only reader. `block` is changed in place."""
    read = set(used_in(block))
    nodes = [node for node in block.nodes if name_of(node) != "unbind" or node.results[0] in read]
    reads, renamed = Counter(used_in(replace(block, nodes=nodes))), dict[Value, Value]()
    stacks = {value for node in nodes if isinstance(node, Scan) for value in node.results}
    block.nodes.clear()
    for node in nodes:
        for inner in node.blocks:
            without_spare_copies(inner)
        if (
            isinstance(node, Known)
            and node.name == "clone"
            and node.args[0] in stacks
            and node.args[1] is torch.contiguous_format
            and reads[node.args[0]] == 1
        ):
            renamed[node.args[0]] = node.results[0]
        else:
            block.nodes.append(node)
    for node in block.nodes:
        node.results = substituted(node.results, renamed)


class Partition:
    def __init__(self, s: Control, root: Block) -> None:
        self.s, self.memory = s, Memory(root)

    def _clusters(self, block: Block) -> list[_Cluster]:
        active, end = self.s.active, _Cluster((len(block.nodes), 0), [])
        readers: dict[Value, set[_Cluster]] = defaultdict(set, {value: {end} for value in values_in(block.results)})
        # Those of its readers that give a value a gradient.
        givers = defaultdict(set, {value: {end} for value in readers})
        clusters = []
        for position, node in reversed(list(enumerate(block.nodes))):
            read = [value for value in node.results if readers[value]]
            # A unit may yet need a number.
            if not (read or has_effect(node) or any(v.kind not in (Kind.TENSOR, Kind.TENSORS) for v in node.results)):
                continue
            roots = [value for value in read if value in active and givers[value]]
            cluster = _Cluster((position, 0), [], isinstance(node, Known | Inlined) and not is_view(node), read, roots)
            if isinstance(node, Known | Inlined):
                value, first = read[0], min(readers[read[0]], key=lambda reader: reader.position)
                is_shared = len(readers[value]) > 1
                has_room = first.is_open and len(first.nodes) < MAX_NODES
                if has_room and (not roots or givers[value] == {first}) and not (is_shared and is_view(node)):
                    cluster = first
                    cluster.outputs += [value] if is_shared else []
                elif is_view(node):
                    # It waits for its first reader, so that what it views can join a unit that comes before that.
                    cluster.position = first.position[0], first.position[1] - 1
                given = flows(node, active) if roots else []
            else:
                given = [] if asks_shape_or_type(node) or stops_gradient(node) else list(uses(node))
            clusters += [] if cluster.nodes else [cluster]
            cluster.nodes.append(node)
            for value in uses(node):
                readers[value].add(cluster)
            for value in given:
                givers[value].add(cluster)
        return sorted(clusters, key=lambda cluster: cluster.position)

    def block(self, block: Block) -> Block:
        s, nodes = self.s, list[Node]()
        if block not in s.dims_in:
            return block
        setting = Setting(s.typed, s.dims_in[block], s.active, self.memory.is_private, self.memory.is_exposed)
        for cluster in self._clusters(block):
            own = cluster.nodes[::-1]
            if isinstance(own[0], Scan):
                nodes += self._scan(setting, own[0], cluster)
            elif cluster.is_open and _is_worthwhile(own):
                try:
                    unit = straight_unit(setting, own, cluster.outputs, next(iter(cluster.roots), None))
                    nodes.append(self._call(unit, own, cluster))
                except Untyped as error:
                    s.reasons[own[-1].location] = str(error)
                    nodes += with_calls(own)
            else:
                nodes += [with_blocks(node, self.block) for node in with_calls(own)]
        return Block(block.params, nodes, block.results)

    def _call(self, unit: Unit, nodes: list[Node], cluster: _Cluster) -> Fused:
        s, given = self.s, [value for value in free_in(nodes) if is_tensor(value)]
        is_inert = not s.grad_enabled or s.inert.issuperset(given) or s.inert.issuperset(cluster.outputs)
        s.active.difference_update(value for value in cluster.outputs if value not in cluster.roots)
        return Fused(tuple(unit.inputs), cluster.outputs, unit.location, replace(unit, is_inert=is_inert))

    def _scan(self, setting: Setting, scan: Scan, cluster: _Cluster) -> list[Node]:
        try:
            unit, least = scan_unit(setting, scan, cluster.outputs, cluster.roots)
            if setting.typed.hint(scan.args[0]) < least:
                raise Untyped("the loop is short")
        except Untyped as error:
            self.s.reasons[scan.location] = str(error)
            add_plain_loop(typed := setting.builder(scan.location), Trips.of(scan), scan.results)
            return typed.nodes
        before = Builder(scan.location)
        if least > 2 and isinstance(scan.args[0], Value):
            message = f"a loop has at least {least} trips ({scan.location.brief})"
            before.add(SizeGuard((before.prim("ge", scan.args[0], least),), [], scan.location, message))
        return [*before.nodes, self._call(unit, [scan], cluster)]
