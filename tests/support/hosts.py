"""Two hosts on one machine: network namespaces joined by a cable, each with its own name and a real sshd."""

import contextlib
import os
import secrets
import shutil
import subprocess
from pathlib import Path

from tests.support import jobs
from tests.support.needs import need

ADDRESSES = ("10.77.0.1", "10.77.0.2")  # these exist only inside the namespaces
CABLE = "cable"
_SSHD = "/usr/sbin/sshd"


def _call(*words):
    subprocess.run([str(word) for word in words], check=True, capture_output=True, timeout=30)


class Hosts:
    def __init__(self, folder):
        self.names = [f"hvdtrain-{secrets.token_hex(4)}" for _ in ADDRESSES]
        self.folder = folder

    def on(self, number):
        """The words that run a command on a host. Its ssh uses the test's key and leaves ~/.ssh alone."""
        rename = ["unshare", "--uts", "sh", "-c", f'hostname host{number} && exec "$@"', "sh"]
        path = f"PATH={self.folder}:{os.environ['PATH']}"
        mpi = [f"OMPI_MCA_{layer}_tcp_if_include={CABLE}" for layer in ("oob", "btl")]
        return ["ip", "netns", "exec", self.names[number], *rename, "env", path, *mpi]

    def unplug(self, number):
        _call("ip", "-n", self.names[number], "link", "set", CABLE, "down")

    def limit(self, rate):
        """The cable's, each way, in tc's words."""
        for name in self.names:
            bucket = ["tbf", "rate", rate, "burst", "128kb", "latency", "50ms"]
            _call("tc", "-n", name, "qdisc", "add", "dev", CABLE, "root", *bucket)

    def _connect(self, cleanup):
        for name in self.names:
            _call("ip", "netns", "add", name)
            cleanup.callback(_call, "ip", "netns", "delete", name)
        first, second = self.names
        _call("ip", "link", "add", CABLE, "netns", first, "type", "veth", "peer", "name", CABLE, "netns", second)
        for name, address in zip(self.names, ADDRESSES, strict=True):
            _call("ip", "-n", name, "address", "add", f"{address}/30", "dev", CABLE)
            for link in (CABLE, "lo"):
                _call("ip", "-n", name, "link", "set", link, "up")

    def _start_sshd(self, cleanup):
        key = self.folder / "key"
        _call("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", key)
        client = f"-F none -i {key} -o UserKnownHostsFile=/dev/null -o StrictHostKeyChecking=no -o LogLevel=error"
        (self.folder / "ssh").write_text(f'#!/bin/sh\nexec {shutil.which("ssh")} {client} "$@"\n')
        (self.folder / "ssh").chmod(0o755)
        Path("/run/sshd").mkdir(exist_ok=True)
        options = [f"AuthorizedKeysFile={key}.pub", "StrictModes=no", "PidFile=none", f"ListenAddress={ADDRESSES[1]}"]
        server = [_SSHD, "-D", "-e", "-f", os.devnull, "-h", key, *(f"-o{option}" for option in options)]
        sshd = cleanup.enter_context(jobs.Job([*self.on(1), *server]))
        cleanup.callback(self._end_processes)
        sshd.until(lambda: "listening" in sshd.output, timeout=30)

    def _end_processes(self):
        """sshd rewrites its environment, so it is found by its namespace, which holds only what we started."""
        listed = subprocess.run(["ip", "netns", "pids", self.names[1]], capture_output=True, text=True, timeout=30)
        for pid in listed.stdout.split():
            with contextlib.suppress(ProcessLookupError):
                os.kill(int(pid), 9)


@contextlib.contextmanager
def two_hosts(folder):
    tools = all(shutil.which(tool) for tool in ("ip", "ssh", "unshare", _SSHD))
    need(tools and os.geteuid() == 0, "root, iproute2 and openssh-server")
    hosts = Hosts(folder)
    with contextlib.ExitStack() as cleanup:
        hosts._connect(cleanup)
        hosts._start_sshd(cleanup)
        yield hosts


def one_host():
    """The words that run a command on a host whose name resolves to its network's address. The cable leads nowhere."""
    need(shutil.which("ip") and shutil.which("unshare") and os.geteuid() == 0, "root and iproute2")
    steps = [
        f"ip link add {CABLE} type veth peer name other-end",
        f"ip address add {ADDRESSES[0]}/30 dev {CABLE}",
        *(f"ip link set {link} up" for link in ("lo", CABLE, "other-end")),
        f"ip route add default via {ADDRESSES[1]}",
        "hostname host0",
        f"printf '127.0.0.1 localhost\\n{ADDRESSES[0]} host0\\n127.0.1.1 debian\\n' > etc-hosts",
        "mount --bind etc-hosts /etc/hosts",
        "unset OMPI_MCA_oob_tcp_if_include OMPI_MCA_btl_tcp_if_include",
        'exec "$@"',
    ]
    return ["unshare", "--net", "--uts", "--mount", "sh", "-c", " && ".join(steps), "sh"]


def loopback_only():
    """The words that run a command with no network but its own loopback interface."""
    need(shutil.which("ip") and shutil.which("unshare") and os.geteuid() == 0, "root and iproute2")
    return ["unshare", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
