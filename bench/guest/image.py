"""Build and cache a minimal Debian disk image with its kernel. It does not contain flawd."""

from __future__ import annotations

import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path

SUITE, PYTHON_VERSION = "bookworm", "3.11"
# As on a fresh JetPack, there is no python3-venv and no pip.
PACKAGES = "systemd-sysv,udev,dbus,kmod,procps,python3,linux-image-amd64,e2fsprogs"
DISK_SIZE = "4G"
AGENT_UNIT = "[Service]\nExecStart=/usr/local/sbin/agent\nOOMScoreAdjust=-1000\n"


@dataclass(frozen=True)
class DiskImage:
    disk: Path
    kernel: Path
    initrd: Path


def find_debian_mirror() -> str:
    """Return the Debian mirror that the host's apt is configured to use."""
    query = ["apt-get", "indextargets", "--format", "$(REPO_URI)", "Label: Debian"]
    mirrors = subprocess.check_output(query, text=True).split()
    if not mirrors:
        raise SystemExit("apt lists no Debian mirror; run apt-get update on a Debian host")
    return mirrors[0]


def build_base_image(cache_directory: Path) -> DiskImage:
    image = DiskImage(
        cache_directory / "base.img", cache_directory / "vmlinuz", cache_directory / "initrd.img"
    )
    if image.disk.exists():
        return image
    root, partial_path = cache_directory / "root", cache_directory / "base.part"
    if root.exists():
        raise SystemExit(
            f"{root} remains from a failed build; unmount everything below it and remove it"
        )
    cache_directory.mkdir(parents=True, exist_ok=True)
    with (cache_directory / "debootstrap.log").open("w") as log:
        options = ["--variant=minbase", "--arch=amd64", f"--include={PACKAGES}"]
        command = ["debootstrap", *options, SUITE, root, find_debian_mirror()]
        subprocess.run(command, stdout=log, stderr=log, check=True)
    shutil.copy(root / "vmlinuz", image.kernel)
    shutil.copy(root / "initrd.img", image.initrd)
    shutil.rmtree(root / "var/cache/apt/archives")
    (root / "etc/hostname").write_text("guest\n")
    (root / "etc/fstab").write_text("/dev/vda / ext4 defaults 0 1\n")
    shutil.copy(Path(__file__).with_name("agent.sh"), root / "usr/local/sbin/agent")
    unit_directory = root / "etc/systemd/system"
    (unit_directory / "agent.service").write_text(AGENT_UNIT)
    (unit_directory / "multi-user.target.wants/agent.service").symlink_to("../agent.service")
    subprocess.run(["mkfs.ext4", "-qF", "-d", root, partial_path, DISK_SIZE], check=True)
    shutil.rmtree(root)
    partial_path.replace(image.disk)
    return image
