"""Chooses the network interface by which the ranks of several machines reach each other."""

import os
import socket
from contextlib import suppress
from datetime import timedelta
from ipaddress import ip_address
from typing import Any

import psutil
import torch.distributed as dist


def meet_across_machines(timeout: timedelta) -> dict[str, Any]:
    """Meet the other ranks at MASTER_ADDR, and return the arguments that form a process group there.

    Left alone, gloo listens at the address of the host's own name, which Debian and Ubuntu put on the loopback.
    """
    store, rank, count = next(dist.rendezvous("env://", timeout=timeout))
    address = _own_address_towards(os.environ["MASTER_ADDR"])
    if rank == count - 1:
        store.set("gspo/last_address", address or "localhost")
    if not address:  # this is the first machine, and MASTER_ADDR is its own name
        address = _own_address_towards(store.get("gspo/last_address").decode())
    for interface, entries in psutil.net_if_addrs().items():
        if any(entry.address == address for entry in entries):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
    return {"store": dist.PrefixStore("default_pg", store), "rank": rank, "world_size": count}


def _own_address_towards(host: str) -> str | None:
    """None if the name is unknown or stands for the loopback. Connecting a UDP socket sends nothing."""
    with suppress(socket.gaierror):
        for family, kind, _, _, target in socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM):
            with suppress(OSError), socket.socket(family, kind) as probe:
                probe.connect(target)
                own = probe.getsockname()[0]
                return None if ip_address(own).is_loopback else own
    return None
