"""Finds this host's addresses and network interfaces, and tells the engines which interface to use."""

import contextlib
import ipaddress
import os
import socket

import psutil

LOOPBACK = "127.0.0.1"
_MPI_TRANSPORTS = "OMPI_MCA_btl"


def is_reachable(address: str | None) -> bool:
    """Returns whether other hosts could use an IP address, which means that it is not a loopback address."""
    return address is not None and not ipaddress.ip_address(address).is_loopback


def named_address() -> str | None:
    """Returns the IP address that this host's name resolves to, or None. On Debian that is often 127.0.1.1."""
    with contextlib.suppress(OSError):
        return str(socket.getaddrinfo(socket.gethostname(), None)[0][4][0])
    return None


def address_towards(host: str) -> str | None:
    """Returns the local IP address from which this host would reach another, or None. No packet is sent."""
    with contextlib.suppress(OSError):
        family, kind, _, _, target = socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM)[0]
        with socket.socket(family, kind) as probe:
            probe.connect(target)
            return probe.getsockname()[0]
    return None


def interface_with(address: str | None) -> str | None:
    interfaces = psutil.net_if_addrs().items()
    return next((name for name, entries in interfaces if any(entry.address == address for entry in entries)), None)


def interface_variables(address: str) -> dict[str, str]:
    """Returns the environment variables that make Gloo and NCCL use the network interface with this address."""
    name = interface_with(address)
    if not name:
        return {}
    return {"HOROVOD_GLOO_IFACE": name, "GLOO_SOCKET_IFNAME": name, "NCCL_SOCKET_IFNAME": f"={name}"}


def stay_on_loopback() -> None:
    """Makes Gloo, NCCL and Open MPI use only loopback and shared memory, unless the user's variables say otherwise."""
    for name, value in interface_variables(LOOPBACK).items():
        os.environ.setdefault(name, value)
    # Open MPI's TCP transport listens on every interface, whichever it is told to use, and so may UCX and libfabric.
    # One host needs only shared memory, which Open MPI 4 calls vader and Open MPI 5 sm.
    transports = os.environ.get(_MPI_TRANSPORTS, "^")
    excluded = set(filter(None, transports[1:].split(",")))
    if transports.startswith("^") and not excluded & {"vader", "sm"}:
        os.environ[_MPI_TRANSPORTS] = "^" + ",".join(sorted(excluded | {"ofi", "openib", "tcp", "uct"}))
        os.environ.setdefault("OMPI_MCA_pml", "ob1")
