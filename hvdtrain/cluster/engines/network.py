"""This host's addresses and network interfaces."""

import contextlib
import ipaddress
import socket

import psutil


def is_reachable(address: str | None) -> bool:
    """Whether other hosts could use the address."""
    return address is not None and not ipaddress.ip_address(address).is_loopback


def named_address() -> str | None:
    """What the host's name resolves to. Debian makes that 127.0.1.1."""
    with contextlib.suppress(OSError):
        return str(socket.getaddrinfo(socket.gethostname(), None)[0][4][0])
    return None


def address_towards(host: str) -> str | None:
    """The address from which this host would reach that one. Connecting a datagram socket sends nothing."""
    with contextlib.suppress(OSError):
        family, kind, _, _, target = socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM)[0]
        with socket.socket(family, kind) as probe:
            probe.connect(target)
            return probe.getsockname()[0]
    return None


def interface_with(address: str | None) -> str | None:
    interfaces = psutil.net_if_addrs().items()
    return next((name for name, entries in interfaces if any(entry.address == address for entry in entries)), None)
