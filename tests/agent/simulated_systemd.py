"""A simulated systemd on a made-up node. It answers D-Bus on a real socket, and owns the pods' slices."""

import socket
import threading
from contextlib import suppress

from jeepney import HeaderFields, Parser, new_error, new_method_return

from tests.support.node_tree import write

_INFINITY = (1 << 64) - 1


class SimulatedSystemd:
    """Use it in a `with`."""

    def __init__(self, tree):
        self.tree, self.properties, self.refusing = tree, {}, False
        write(tree.proc / "1/comm", "systemd\n")
        (tree.root / "run/dbus").mkdir(parents=True)
        self._listener = socket.create_server(str(tree.root / "run/dbus/system_bus_socket"), family=socket.AF_UNIX)

    def __enter__(self):
        threading.Thread(target=self._accept, daemon=True).start()
        return self

    def __exit__(self, *_):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def reload(self):
        """Writes each slice's files from its properties, as at `daemon-reload` and when a container starts."""
        for uid in self.tree.pods:
            properties = self.properties.get(self.tree.file(uid, "cpu.max").parent.name, {})
            per_second, memory = (properties.get(name, _INFINITY) for name in ("CPUQuotaPerSecUSec", "MemoryMax"))
            quota = "max" if per_second == _INFINITY else per_second // 10_000 * 1000  # it stores whole percent
            write(self.tree.file(uid, "cpu.max"), f"{quota} 100000\n")
            write(self.tree.file(uid, "memory.max"), f"{'max' if memory == _INFINITY else memory}\n")
            write(self.tree.file(uid, "cpu.weight"), f"{properties.get('CPUWeight', 1)}\n")

    def _accept(self):
        with suppress(OSError):
            while True:
                threading.Thread(target=self._serve, args=(self._listener.accept()[0],), daemon=True).start()

    def _serve(self, connection):
        with connection, connection.makefile("rb") as stream, suppress(OSError):
            stream.readline()
            connection.sendall(b"OK 0123456789abcdef0123456789abcdef\r\n")
            stream.readline()
            parser = Parser()
            while data := stream.read1():
                for call in parser.feed(data):
                    connection.sendall(self._answer(call).serialise(serial=call.header.serial))

    def _answer(self, call):
        match call.header.fields[HeaderFields.member]:
            case "Hello":
                return new_method_return(call, "s", (":1.1",))
            case _ if self.refusing:
                return new_error(call, "org.freedesktop.DBus.Error.AccessDenied", "s", ("Access denied",))
            case "SetUnitProperties":
                unit, is_runtime, changes = call.body
                assert is_runtime
                self.properties.setdefault(unit, {}).update({name: value for name, (_, value) in changes})
        return new_method_return(call)
