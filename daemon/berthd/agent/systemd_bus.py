"""Sets properties of systemd's units over D-Bus.

systemd owns the cgroups of its units, and writes their settings again whenever it starts a container below one or is
reloaded. A value that is only in the cgroup's file is lost then; a value that is a property of the unit is kept.

The runtime's NRI hook would be the other way. It is not used because containerd lacks it before 1.7, and has it
switched off before 2.0.
"""

import time
from typing import Any

from berthd.model.formats.errors import BadInput

BUS_SOCKET = "/run/dbus/system_bus_socket"
INFINITY = (1 << 64) - 1

_TIMEOUT_SECONDS = 10.0
_RETRY_SECONDS = 1.0


class SystemdBus:
    """A connection to the system bus that is made on first use, and again after a failure."""

    def __init__(self, socket_path: str) -> None:
        self._socket_path = socket_path
        self._connection: Any = None
        self._error = ""
        self._retry_at = float("-inf")

    def check(self) -> None:
        """Raise `BadInput` if the bus cannot be reached."""
        if self._connection is None:
            self._call("org.freedesktop.DBus.Peer", "Ping")

    def set_property(self, unit: str, name: str, value: int) -> None:
        """Set a numeric property until the unit ends or the machine reboots."""
        self._call(
            "org.freedesktop.systemd1.Manager", "SetUnitProperties", "sba(sv)", (unit, True, [(name, ("t", value))])
        )

    def _call(self, interface: str, method: str, signature: str | None = None, body: tuple[object, ...] = ()) -> None:
        from jeepney import DBusAddress, MessageType, new_method_call
        from jeepney.io.blocking import open_dbus_connection

        if time.monotonic() < self._retry_at:  # or a silent systemd would cost a timeout for each pod
            raise BadInput(self._error)
        manager = DBusAddress("/org/freedesktop/systemd1", "org.freedesktop.systemd1", interface)
        try:
            if self._connection is None:
                self._connection = open_dbus_connection(f"unix:path={self._socket_path}", auth_timeout=_TIMEOUT_SECONDS)
            call = new_method_call(manager, method, signature, body)
            reply = self._connection.send_and_get_reply(call, timeout=_TIMEOUT_SECONDS)
            if reply.header.message_type is not MessageType.error:
                return
            why = " ".join(map(str, reply.body))
        except (OSError, ValueError) as error:
            why = str(error) or f"no answer in {_TIMEOUT_SECONDS:.0f}s"
            self._retry_at = time.monotonic() + _RETRY_SECONDS
        if self._connection is not None:
            self._connection.close()
        self._connection, self._error = None, f"systemd, at {self._socket_path}: {why}"
        raise BadInput(self._error)
