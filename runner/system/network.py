"""This machine's addresses."""

import socket

import psutil


def interface_of(address: str) -> str:
    """Return the name of the network interface that has this address."""
    for name, entries in psutil.net_if_addrs().items():
        if any(entry.address == address for entry in entries):
            return name
    # Every address in 127.0.0.0/8 is loopback, though only the first is listed.
    return socket.if_indextoname(1)


def free_port(address: str) -> int:
    """Return a port on which nothing listens just now."""
    with socket.create_server((address, 0)) as server:
        return int(server.getsockname()[1])
