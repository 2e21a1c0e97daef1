"""Lets the workers' watchdogs reach each other while the engine is stuck, with one line of JSON each way over TCP."""

import asyncio
import contextlib
import ipaddress
import json
import os
import secrets
import socket
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from hvdtrain.cluster.base import Cluster

Message = dict[str, Any]

PATIENCE = 3.0  # seconds for an answer
_AT_ONCE = 200  # connections
_LOOPBACK = "127.0.0.1"


class Peer(NamedTuple):
    """Where another worker's watchdog listens, and the key that it requires in each request."""

    rank: int
    host: str
    addresses: list[str]
    port: int
    key: str


def _network() -> str:
    """Returns an id of this process's network namespace, which is equal for processes that share a loopback
    interface.
    """
    with contextlib.suppress(OSError):
        return Path("/proc/sys/kernel/random/boot_id").read_text() + os.readlink("/proc/self/ns/net")
    return socket.gethostname()


def _addresses() -> list[str]:
    found = (entry for entries in psutil.net_if_addrs().values() for entry in entries)
    parsed = (ipaddress.ip_address(x.address) for x in found if x.family in (socket.AF_INET, socket.AF_INET6))
    return [str(address) for address in parsed if not (address.is_loopback or address.is_link_local)]


def meet(cluster: Cluster) -> tuple[socket.socket, list[Peer]]:
    """Opens this watchdog's listening socket, and returns it with every worker's address. All must call it together."""
    mine = _network()
    networks = cluster.gather(mine)
    if len(set(networks)) == 1:
        listener = socket.create_server((_LOOPBACK, 0))
    else:
        both = socket.has_dualstack_ipv6()
        listener = socket.create_server(
            ("", 0), family=socket.AF_INET6 if both else socket.AF_INET, dualstack_ipv6=both
        )
    own = Peer(cluster.rank, socket.gethostname(), _addresses(), listener.getsockname()[1], secrets.token_hex(16))
    peers = cluster.gather(own)
    # An address that several hosts have, such as Docker's bridge, leads to none of the others.
    owners = Counter(
        x for _, x in {(network, x) for network, peer in zip(networks, peers, strict=True) for x in peer.addresses}
    )
    return listener, [
        peer._replace(addresses=[_LOOPBACK] if network == mine else [x for x in peer.addresses if owners[x] == 1])
        for network, peer in zip(networks, peers, strict=True)
    ]


async def serve(listener: socket.socket, key: str, answer: Callable[[Message], Message]) -> asyncio.Server:
    async def reply(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.closing(writer), contextlib.suppress(Exception, asyncio.CancelledError):
            theirs, _, message = (await asyncio.wait_for(reader.readline(), PATIENCE)).partition(b" ")
            if secrets.compare_digest(theirs, key.encode()):
                writer.write(json.dumps(answer(json.loads(message))).encode() + b"\n")
                await writer.drain()

    return await asyncio.start_server(reply, sock=listener, backlog=1024)


async def _ask_at(address: str, peer: Peer, message: Message) -> Message:
    reader, writer = await asyncio.open_connection(address, peer.port)
    with contextlib.closing(writer):
        writer.write(f"{peer.key} {json.dumps(message)}\n".encode())
        return json.loads(await reader.readline())


async def _ask(peer: Peer, message: Message) -> Message | str:
    attempts = [asyncio.ensure_future(_ask_at(address, peer, message)) for address in peer.addresses]
    outcome = "silent"
    try:
        for attempt in asyncio.as_completed(attempts, timeout=PATIENCE):
            try:
                return await attempt
            except (ConnectionError, ValueError):
                outcome = "gone"
            except OSError:  # no route, or the time is up
                continue
        return outcome
    finally:
        for attempt in attempts:
            attempt.cancel()
        await asyncio.gather(*attempts, return_exceptions=True)


async def ask(peers: Sequence[Peer], message: Message) -> list[Message | str]:
    """Sends a message to each peer and returns the answers: "gone" for a closed port, and "silent" for no reply."""
    turns = asyncio.Semaphore(_AT_ONCE)

    async def in_turn(peer: Peer) -> Message | str:
        async with turns:
            return await _ask(peer, message)

    return await asyncio.gather(*map(in_turn, peers))
