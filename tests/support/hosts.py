"""Hosts on this machine, each with network, host-name and mount namespaces of its own, and a cable between two.

A namespace lasts only as long as its processes, so none is left behind even if the tests are killed.
"""

import os
import shutil
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil

UNSHARE = ["unshare", "--net", "--uts", "--mount"]
ADDRESSES = {"east": "192.0.2.1", "west": "192.0.2.2"}  # reserved for examples. The hosts have no other route
# `cat` holds the namespaces until its input closes.
BOOT = 'hostname "$0" && mount --bind "$1" /etc/hosts && mount --bind "$2" "$3" && ip link set lo up && echo up && cat'


def why_unavailable():
    """Why this machine cannot make hosts, or None."""
    if sys.platform != "linux":
        return "only Linux has namespaces"
    for program, package in {"ip": "iproute2", "unshare": "util-linux", "nsenter": "util-linux"}.items():
        if not shutil.which(program):
            return f"{program} is missing, which {package} has"
    trial = subprocess.run([*UNSHARE, "ip", "link", "add", "type", "veth"], capture_output=True, text=True)
    return f"namespaces with a veth pair cannot be made: {trial.stderr.strip()}" if trial.returncode else None


class Host:
    """Its own disk is mounted at `folder/local`. From outside, that disk is at `disk`."""

    def __init__(self, name, folder):
        self.name, self.address = name, ADDRESSES[name]
        self.disk, local = folder / f"{name}-disk", folder / "local"
        for path in (local, self.disk / "tmp", self.disk / "home"):
            path.mkdir(parents=True, exist_ok=True)
        # As Debian and Ubuntu install it: a host's own name stands for a loopback address.
        names = {"localhost": "127.0.0.1"} | ADDRESSES | {name: "127.0.1.1"}
        hosts_file = folder / f"{name}-hosts"
        hosts_file.write_text("".join(f"{address} {each}\n" for each, address in names.items()))
        boot = [*UNSHARE, "sh", "-c", BOOT, name, hosts_file, self.disk, local]
        self.init = subprocess.Popen(boot, stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=True)
        assert self.init.stdout.readline() == b"up\n"
        # Put before a command, this runs it on the host.
        self.shell = ["nsenter", f"--target={self.init.pid}", "--net", "--uts", "--mount", "env", f"--chdir={folder}"]
        self.shell += [f"--unset={each}" for each in ("GLOO_SOCKET_IFNAME", "HF_DATASETS_CACHE", "XDG_CACHE_HOME")]
        self.shell += [f"TMPDIR={local}/tmp", f"HOME={local}/home", f"HF_HOME={local}/home/huggingface"]

    def ip(self, arguments):
        subprocess.run([*self.shell, "ip", *arguments.split()], check=True)

    def close(self):
        """End all that was started on this host."""
        own = Path(f"/proc/{self.init.pid}/ns/net").readlink()
        assert own != Path("/proc/self/ns/net").readlink()
        for pid in psutil.pids():
            with suppress(OSError):
                if Path(f"/proc/{pid}/ns/net").readlink() == own:
                    os.kill(pid, signal.SIGKILL)
        self.init.communicate()


def connect(first, second):
    """Each end has another name, as the network cards of two machines may."""
    first.ip(f"link add {first.name}0 type veth peer name {second.name}0 netns {second.init.pid}")
    for host in (first, second):
        host.ip(f"address add {host.address}/24 dev {host.name}0")
        host.ip(f"link set {host.name}0 up")
