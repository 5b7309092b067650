"""The QEMU guest: power control, a root shell, a serial link and a USB port, but no network."""

from __future__ import annotations

import base64
import json
import socket
import subprocess
from contextlib import ExitStack, suppress
from pathlib import Path

from bench.guest.image import DiskImage
from calib.harness import find_free_port, wait_until

COMMAND_TIMEOUT_S = 900  # installation is slow in software emulation


class CheckFailedError(Exception):
    """The installed service did not behave as expected."""


class VirtualMachine:
    def __init__(self, image: DiskImage, installer_disk: Path, directory: Path) -> None:
        self._image, self._installer_disk, self._directory = image, installer_disk, directory
        self.receiver_path = directory / "buzzer"
        self.link_address = ""
        self._qemu: subprocess.Popen[bytes] | None = None
        self._sockets = ExitStack()
        subprocess.run(["cp", "--sparse=always", image.disk, directory / "disk.img"], check=True)

    def _build_qemu_command(self, link_port: int) -> list[str]:
        directory, server = self._directory, "server=on,wait=off"
        return [
            "qemu-system-x86_64", "-accel", "tcg", "-cpu", "Nehalem", "-smp", "2", "-m", "2048",
            "-nodefaults", "-nic", "none", "-display", "none",
            "-kernel", str(self._image.kernel), "-initrd", str(self._image.initrd),
            "-append", "root=/dev/vda console=ttyS0 quiet mitigations=off",
            "-drive", f"file={directory}/disk.img,format=raw,if=virtio",
            "-drive", f"file={self._installer_disk},format=raw,if=virtio,readonly=on",
            "-chardev", f"file,id=console,path={directory}/console.log,append=on",
            "-serial", "chardev:console",
            "-serial", f"tcp:127.0.0.1:{link_port},{server},nodelay=on",
            "-device", "qemu-xhci",
            "-device", "virtio-serial",
            "-chardev", f"socket,id=shell,path={directory}/shell,{server}",
            "-device", "virtserialport,chardev=shell,name=shell",
            "-qmp", f"unix:{directory}/monitor,{server}",
        ]  # fmt: skip

    def _connect_socket(self, name: str):
        channel = self._sockets.enter_context(socket.socket(socket.AF_UNIX))
        wait_until(lambda: channel.connect_ex(str(self._directory / name)) == 0)
        channel.settimeout(COMMAND_TIMEOUT_S)
        return self._sockets.enter_context(channel.makefile("rw"))

    def power_on(self) -> None:
        self.power_off()
        link_port = find_free_port()
        self.link_address = f"tcp://127.0.0.1:{link_port}"
        self._qemu = subprocess.Popen(self._build_qemu_command(link_port), stdin=subprocess.DEVNULL)
        self._shell, self._monitor = self._connect_socket("shell"), self._connect_socket("monitor")
        self._execute_qmp("qmp_capabilities")
        if self._shell.readline() != "ready\n":
            raise CheckFailedError("the guest did not boot")

    def cut_power(self) -> None:
        """Kill QEMU. The guest's page cache is lost; writes that reached the disk persist."""
        if self._qemu:
            self._qemu.kill()

    def power_off(self) -> None:
        self.cut_power()
        if self._qemu:
            self._qemu.wait()
        with suppress(OSError):
            self._sockets.close()

    def _execute_qmp(self, name: str, **arguments: object) -> None:
        print(json.dumps({"execute": name, "arguments": arguments}), file=self._monitor, flush=True)
        while "return" not in (response := json.loads(self._monitor.readline())):
            if "error" in response:
                raise RuntimeError(f"QMP command {name} failed: {response['error']}")

    def connect_usb_serial(self) -> None:
        """Attach an emulated FTDI adapter that is connected to `receiver_path`."""
        backend = {"type": "serial", "data": {"device": str(self.receiver_path)}}
        self._execute_qmp("chardev-add", id="buzzer", backend=backend)
        self._execute_qmp(
            "device_add", id="usb", driver="usb-serial", chardev="buzzer", serial="BUZZER"
        )

    def disconnect_usb_serial(self) -> None:
        self._execute_qmp("device_del", id="usb")

    def try_command(self, command: str) -> tuple[int, str]:
        print(base64.b64encode(command.encode()).decode(), file=self._shell, flush=True)
        status, _, output = self._shell.readline().partition(" ")
        if not status:
            raise CheckFailedError(f"the guest went down during: {command}")
        return int(status), base64.b64decode(output).decode(errors="replace")

    def run(self, command: str) -> str:
        status, output = self.try_command(command)
        if status:
            raise CheckFailedError(f"status {status} from `{command}`: {output[-1500:]}")
        return output
