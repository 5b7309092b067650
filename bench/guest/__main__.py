"""python -m bench.guest EXCERPT [--cache DIRECTORY] [--only fresh|upgrade]

Run as root, on Debian with debootstrap, e2fsprogs and qemu-system-x86. EXCERPT is the Avicon-31
echo list 661.csv. Each step prints one JSON line. The exit status is 1 if any step failed.
"""

from __future__ import annotations

import argparse
import signal
import sys
import time
from contextlib import closing, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

from bench.figures import print_metrics
from bench.guest import fresh, upgrade
from bench.guest.image import build_base_image
from bench.guest.installer_disk import CHECKOUT, build_installer_disk
from bench.guest.machine import CheckFailedError, VirtualMachine
from bench.guest.trolley import GuestDevice

GUESTS = {"fresh": fresh.STEPS, "upgrade": upgrade.STEPS}


def run_steps(device: GuestDevice, steps, log_directory: Path) -> list[str]:
    """Return the names of the failed steps. Stop if the first step, the installation, fails."""
    failed = []
    for step in steps:
        start_s = time.monotonic()
        try:
            metrics = {"passed": True} | step(device)
        except (CheckFailedError, OSError) as error:
            log_path = log_directory / f"{step.__name__}.log"
            metrics = {"passed": False, "error": str(error), "log": str(log_path)}
            failed.append(step.__name__)
            with suppress(CheckFailedError, OSError, ValueError):  # the guest may be down
                log_path.write_text(device.try_command("journalctl --no-pager --lines=400")[1])
        print_metrics(step=step.__name__, **metrics, duration_s=round(time.monotonic() - start_s))
        if steps[0].__name__ in failed:
            break
    return failed


def main() -> int:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("excerpt", type=Path)
    parser.add_argument("--cache", type=Path, default=CHECKOUT / "work/guest")
    parser.add_argument("--only", choices=GUESTS)
    options = parser.parse_args()
    if not options.excerpt.is_file():
        parser.error(f"{options.excerpt} is not a file")
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # so that no guest is left running
    start_s, failed = time.monotonic(), []
    image = build_base_image(options.cache.resolve())
    with TemporaryDirectory() as temporary_directory:
        installer_disk = build_installer_disk(Path(temporary_directory))
        for name in [options.only] if options.only else GUESTS:
            directory = Path(temporary_directory, name)
            directory.mkdir()
            with closing(
                GuestDevice(VirtualMachine(image, installer_disk, directory), options.excerpt)
            ) as device:
                failed += run_steps(device, GUESTS[name], options.cache)
    print_metrics(failed=failed, duration_s=round(time.monotonic() - start_s))
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
