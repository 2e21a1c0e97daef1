"""Compiles the graph that torch.compile has traced in pieces, one for each bucket of gradients.

A graph that is compiled whole has one backward function, which hands over all gradients at its very end. In pieces, the
last layers' gradients cross the network while the first layers' are still being computed. torch does this for
DistributedDataParallel too, but by DDP's buckets, whose last one is large.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import fx, nn
from torch.fx.passes.split_module import split_module

from hvdtrain.cluster.buckets import cut


def piece_of_nodes(graph: fx.Graph) -> dict[fx.Node, int]:
    """Numbers the pieces in the order of the forward pass. Each begins where a bucket's parameters are first used."""
    first_users: dict[fx.Node, fx.Node] = {}
    for node in graph.nodes:
        for given in filter(_is_trained, node.all_input_nodes):
            first_users.setdefault(given, node)
    backwards = list(reversed(first_users))
    values = [node.meta["example_value"] for node in backwards]
    buckets = cut([x.numel() * x.element_size() for x in values], [(x.device, x.dtype) for x in values])
    # The forward pass's first bucket has no piece before it.
    beginnings = {first_users[backwards[bucket[-1]]] for bucket in buckets} - set(list(first_users.values())[:1])
    pieces, number = {}, 0
    for node in graph.nodes:
        number += node in beginnings
        pieces[node] = number
    return pieces


def _is_trained(node: fx.Node) -> bool:
    value = node.meta.get("example_value")
    return node.op in ("placeholder", "get_attr") and isinstance(value, nn.Parameter) and value.requires_grad


def in_pieces(whole: fx.GraphModule) -> Callable[..., Any] | None:
    """Returns the graph as pieces that are compiled when they first run, or None if it has only one."""
    pieces = piece_of_nodes(whole.graph)
    if not any(pieces.values()):
        return None
    split = split_module(whole, torch.nn.Module(), pieces.__getitem__, keep_original_order=True)
    for piece in split.children():
        piece.compile()
    return split
