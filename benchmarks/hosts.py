"""Two hosts on this machine. Each has its own network, name and shared memory, so only their link joins them."""

import ctypes
import os
import shutil
import subprocess
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

LINK = "link0"
ADDRESSES = ("192.0.2.1", "192.0.2.2")  # reserved for examples, and seen only inside the hosts
_NAMESPACES = ("net", "uts", "ipc", "mnt")
_CLONE_FS = 0x200


class Unavailable(RuntimeError):
    pass


@contextmanager
def two_hosts() -> Iterator[list[int]]:
    """Each is named by the id of the process that holds its namespaces, and ends with it."""
    if os.geteuid() != 0 or not all(map(shutil.which, ("ip", "tc", "unshare", "nsenter"))):
        raise Unavailable("hosts need root, `ip` and `tc` from iproute2, and `unshare` and `nsenter` from util-linux")
    with ExitStack() as undo:
        hosts = []
        for name in ("left", "right"):
            script = f"echo {name} > /proc/sys/kernel/hostname && mount -t tmpfs tmpfs /dev/shm && echo && exec cat"
            command = ["unshare", "--net", "--uts", "--ipc", "--mount", "sh", "-c", script]
            holder = undo.enter_context(subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE))
            undo.callback(holder.kill)
            if not holder.stdout.readline():
                raise Unavailable("this machine refuses new namespaces")
            hosts.append(holder.pid)
        call(f"ip link add name {LINK} type veth peer name {LINK} netns {hosts[1]}", hosts[0])
        for host, address in zip(hosts, ADDRESSES, strict=True):
            call(f"ip link set dev {LINK} addrgenmode none", host)  # Gloo must find the one address below.
            call(f"ip address add {address}/30 dev {LINK}", host)
            call(f"ip link set dev {LINK} up", host)
            call("ip link set dev lo up", host)
            limit(10**9, host)  # Fails now if the kernel lacks tbf.
            limit(None, host)
        yield hosts


def enter(host: int) -> None:
    """Move this thread, and those that it starts, to `host`."""
    system, folder = ctypes.CDLL(None, use_errno=True), os.getcwd()
    system.unshare(_CLONE_FS)
    for kind in _NAMESPACES:
        with open(f"/proc/{host}/ns/{kind}") as file:
            if system.setns(file.fileno(), 0):
                raise OSError(ctypes.get_errno(), f"Cannot enter the {kind} namespace of process {host}")
    os.chdir(folder)
    os.environ["GLOO_SOCKET_IFNAME"] = LINK


def on(host: int) -> list[str]:
    """Put before a command that is to run on `host`."""
    return ["nsenter", f"--target={host}", "--net", "--uts", "--ipc", "--mount", f"--wd={os.getcwd()}"]


def limit(rate: int | None, host: int | None = None) -> None:
    """The bytes a second that `host`, or this process's, may send."""
    # A small bucket, so that an idle link saves up nothing; a long queue, so that it drops nothing.
    queue = f"tbf rate {8 * rate}bit burst 256kb limit 64mb" if rate else "pfifo limit 100000"
    call(f"tc qdisc replace dev {LINK} root {queue}", host)


def bytes_sent() -> int:
    """By this thread's host, from the link's counter."""
    lines = Path("/proc/thread-self/net/dev").read_text().splitlines()
    return next(int(line.split(":")[1].split()[8]) for line in lines if line.strip().startswith(f"{LINK}:"))


def call(command: str, host: int | None = None) -> None:
    result = subprocess.run([*(on(host) if host else ()), *command.split()], capture_output=True, text=True)
    if result.returncode:
        raise Unavailable(f"`{command}` failed: {result.stderr.strip()}")
