"""Keeps a write that was decided in one term from being sent in another."""

from berthd.cluster.gate import Gate
from berthd.cluster.port import NOT_SENT, Reply, Request


async def send_in_term(gate: Gate, term: int, call: Request) -> Reply:
    if term != gate.term:
        return Reply(NOT_SENT, b"granted under a Lease that has since been lost")
    return await gate.send(call)
