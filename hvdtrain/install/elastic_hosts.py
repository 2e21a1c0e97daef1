"""Lets an elastic job start on one host, where Horovod would wait for a second one to compare network interfaces with.

`hvdtrain install-horovod` copies this file into Horovod, so it imports nothing of hvdtrain.
"""

import logging
import socket
from collections.abc import Callable
from typing import Any

import psutil

RemoteHosts = Callable[[list[str]], list[str]]  # returns those of the names that are not the launcher's own host


def choose_interfaces(settings: Any, hosts: list[str], remote_hosts: RemoteHosts, common_interfaces: Any) -> Any:
    """Returns the names of the network interfaces that a job uses if it starts on these hosts."""
    if settings.nics or len(hosts) > 1:
        return common_interfaces(settings, hosts)
    if remote_hosts(hosts):  # the launcher's own host is the second one, since the workers must reach it
        return common_interfaces(settings, [*hosts, "localhost"])
    # The host's name says where further hosts will find it. No interface lists Debian's 127.0.1.1.
    address = socket.gethostbyname(hosts[0])
    named = {name for name, entries in psutil.net_if_addrs().items() if address in [x.address for x in entries]}
    return named or common_interfaces(settings, hosts)


class ReachableHosts:
    """Wraps a job's host discovery. If the job listens on loopback, it leaves out other hosts, and says so once."""

    def __init__(self, discovery: Any, remote_hosts: RemoteHosts) -> None:
        self.is_on_loopback = False
        self._discovery, self._remote_hosts = discovery, remote_hosts
        self._is_local: dict[str, bool] = {}

    def find_available_hosts_and_slots(self) -> dict[str, int]:
        found = self._discovery.find_available_hosts_and_slots()
        if not self.is_on_loopback:
            return found
        for host in found.keys() - self._is_local.keys():
            self._is_local[host] = not self._remote_hosts([host])
            if not self._is_local[host]:
                logging.warning(
                    "%s cannot join, since this job started on loopback. To use it, stop the job and run the same "
                    "command again, or start with --network-interface and the interface that leads there.",
                    host,
                )
        return {host: slots for host, slots in found.items() if self._is_local[host]}
