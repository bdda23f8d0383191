"""Sends messages by systemd's notify protocol, for the daemon and the agent."""

import logging
import socket
from collections.abc import MutableMapping

log = logging.getLogger(__name__)


class Notifier:
    """Sends nothing unless systemd started this process."""

    def __init__(self, environment: MutableMapping[str, str]) -> None:
        address = environment.pop("NOTIFY_SOCKET", "")  # or a kubeconfig's credential program would inherit it
        self.address = "\0" + address[1:] if address.startswith("@") else address
        self._has_failed = False

    def send(self, message: str) -> bool:
        if not self.address:
            return False
        try:
            with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sender:
                sender.sendto(message.encode(), socket.MSG_DONTWAIT, self.address)
        except OSError as error:
            if not self._has_failed:
                log.warning("cannot notify systemd: %s", error)
            self._has_failed = True
            return False
        return True
