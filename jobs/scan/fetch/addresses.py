"""Which network addresses a cell may make mmbatch connect to."""

import ipaddress
import socket

from mmbatch.models.errors import RowError

HOW_TO_ALLOW = "set fetch.allow_private to true"
_WRAPS_IPV4 = [ipaddress.ip_network(net) for net in ("::/96", "::ffff:0:0/96", "64:ff9b::/96")]


def is_public(address: str) -> bool:
    """False for loopback, private, link-local and other special ones, also inside IPv6."""
    parsed = ipaddress.ip_address(address)
    if isinstance(parsed, ipaddress.IPv6Address):
        if any(parsed in network for network in _WRAPS_IPV4):
            return is_public(str(ipaddress.IPv4Address(parsed.packed[-4:])))
        if parsed.sixtofour:
            return is_public(str(parsed.sixtofour))
        if parsed.is_site_local:
            return False
    return parsed.is_global and not parsed.is_multicast and not parsed.is_reserved


def public_addresses(host: str) -> list[str]:
    """All of the host's addresses. One that is not public refuses it."""
    records = socket.getaddrinfo(host.strip("[]"), None, type=socket.SOCK_STREAM)
    addresses = list(dict.fromkeys(str(sockaddr[0]) for *_, sockaddr in records))
    if not all(map(is_public, addresses)):
        raise RowError(
            f"{host} is a loopback, private or link-local address; to fetch from it, {HOW_TO_ALLOW}"
        )
    return addresses
