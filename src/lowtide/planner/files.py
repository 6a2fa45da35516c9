"""Parses planner graphs from JSON. `docs/planner.md` describes the format."""

from __future__ import annotations

import json
from typing import Any

from lowtide.errors import ArgumentError
from lowtide.planner.graph import Graph, Node

VERSION = 1
MOST_NODES = 200_000
_MOST_BYTES_IN_ALL = 2**60
_MOST_COST = 1e200


def parse_graph(text: str) -> Graph:
    try:
        document = json.loads(text)
    except RecursionError:
        raise ArgumentError("the graph nests too deeply; it needs only four levels") from None
    except ValueError as error:
        raise ArgumentError(f"the graph is not JSON: {error}") from None
    if not isinstance(document, dict) or not isinstance(document.get("nodes"), list):
        raise ArgumentError('the graph must be an object with a list called "nodes"')
    if _whole(version := document.get("version", VERSION)) != VERSION:
        raise ArgumentError(f"the graph has version {_shown(version)}; lowtide reads {VERSION}")
    entries = document["nodes"]
    if len(entries) > MOST_NODES:
        raise ArgumentError(f"the graph has {len(entries)} nodes; the limit is {MOST_NODES}")
    nodes = [_node(index, entry, len(entries)) for index, entry in enumerate(entries)]
    if sum(node.sizes[0] for node in nodes) > _MOST_BYTES_IN_ALL:
        raise ArgumentError("the graph's sizes add up to more than the limit of 2^60")
    return Graph(nodes)


def _node(index: int, entry: Any, count: int) -> Node:
    def fault(text: str) -> ArgumentError:
        return ArgumentError(f"node {index} {text}")

    if not isinstance(entry, dict) or not {"size", "cost", "inputs"} <= entry.keys():
        raise fault('must be an object with "size", "cost" and "inputs"')
    size, cost, inputs = _whole(entry["size"]), entry["cost"], entry["inputs"]
    if size is None or size < 0:
        raise fault(f"has the size {_shown(entry['size'])}; it must be whole and not negative")
    if type(cost) not in (int, float) or not 0 <= cost <= _MOST_COST:
        raise fault(f"has the cost {_shown(cost)}; it must be a number from 0 to 1e200")
    if not isinstance(inputs, list):
        raise fault('has invalid "inputs"; give a list of node indices')
    reads = []
    for given in inputs:
        source = _whole(given)
        if source is None or not 0 <= source < count:
            raise fault(f"reads {_shown(given)}, which is not the index of a node")
        if source >= index:
            raise fault(f"reads node {source}: that is a cycle, or the nodes are out of order")
        reads.append(source)
    return Node(float(cost), [size], reads)


def _whole(number: Any) -> int | None:
    is_whole = type(number) is int or (type(number) is float and number.is_integer())
    return int(number) if is_whole else None


def _shown(item: Any) -> str:
    if isinstance(item, list | dict):
        return "[...]" if isinstance(item, list) else "{...}"
    return json.dumps(item)[:40]
