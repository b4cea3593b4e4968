"""Directed graphs, as a mapping from each node to those that it points to."""

from collections.abc import Hashable, Mapping, Sequence
from typing import TypeVar

_Node = TypeVar("_Node", bound=Hashable)


def sink_components(edges: Mapping[_Node, Sequence[_Node]]) -> list[list[_Node]]:
    """Returns the strongly connected components that no edge leaves. Every node must be a key."""
    sources: dict[_Node, list[_Node]] = {node: [] for node in edges}
    for node, targets in edges.items():
        for target in targets:
            sources[target].append(node)
    # Kosaraju's algorithm, with the first search on the reversed graph.
    finished = []
    seen = set()
    for root in edges:
        if root in seen:
            continue
        seen.add(root)
        stack = [(root, iter(sources[root]))]
        while stack:
            for node in stack[-1][1]:
                if node not in seen:
                    seen.add(node)
                    stack.append((node, iter(sources[node])))
                    break
            else:
                finished.append(stack.pop()[0])
    owner: dict[_Node, _Node] = {}
    found = []
    for root in reversed(finished):
        if root in owner:
            continue
        owner[root] = root
        component = [root]
        is_sink = True
        for node in component:
            for target in edges[node]:
                if target not in owner:
                    owner[target] = root
                    component.append(target)
                is_sink &= owner[target] == root
        if is_sink:
            found.append(component)
    return found
