"""Install the first release, then upgrade it to this checkout and revert it."""

from __future__ import annotations

from bench.guest.trolley import GuestDevice, require_condition

UNIT_FILES = {
    "flawd.service": "/etc/systemd/system/flawd.service",
    "flawd.sysusers": "/etc/sysusers.d/flawd.conf",
    "70-flawd.rules": "/etc/udev/rules.d/70-flawd.rules",
}
DROP_IN = "/run/systemd/system/flawd.service.d/bench.conf"


def _verify_release(device: GuestDevice, release: str):
    """Verify that the unit files and program of `release` are active and that no alarm is lost."""
    for name, installed_path in UNIT_FILES.items():
        device.run(f"cmp /mnt/{release}/{name} {installed_path}")
    require_condition(
        device.get_unit_property("NeedDaemonReload") == "no",
        "systemd has not reloaded the unit file",
    )
    program = device.run("readlink /opt/flawd")
    require_condition(
        program in device.run(f"ps -o args= {device.get_unit_property('MainPID')}"),
        f"the daemon does not run from {program}",
    )
    has_revert = device.try_command("flawd revert --help")[0] == 0
    require_condition(
        has_revert == (release != "old"), f"the flawd command is not from release {release}"
    )
    return {"alarm_after_s": device.raise_alarm(), "alarms_in_journal": device.wait_for_delivery()}


def _write_drop_in(device: GuestDevice, settings: str) -> None:
    device.run(f"""
        mkdir -p $(dirname {DROP_IN})
        printf '[Service]\\n{settings}\\n' >{DROP_IN}
        systemctl daemon-reload
    """)


def _install_without_bytecode(device: GuestDevice, release: str) -> tuple[int, str]:
    """Install a short-lived release without bytecode compilation, which takes minutes in QEMU."""
    device.run("printf '[install]\\ncompile = no\\n' >/etc/pip.conf")
    result = device.install_release(release)
    device.run("rm /etc/pip.conf")
    return result


def check_old_install(device: GuestDevice):
    device.start_guest()
    device.machine.connect_usb_serial()  # the old unit does not support hotplug
    status, output = device.install_release("old")
    require_condition(status == 0, output)
    device.write_config()
    return _verify_release(device, "old")


def check_failed_upgrade_rollback(device: GuestDevice):
    _write_drop_in(device, "ExecStartPre=test ! -e /opt/flawd/share/flawd/engine")
    status, output = _install_without_bytecode(device, "new")
    _write_drop_in(device, "")
    require_condition(status == 1 and "the old one runs again" in output, output)
    return _verify_release(device, "old")


def check_upgrade(device: GuestDevice):
    status, output = device.install_release("new", "cell")
    require_condition(status == 0 and "still a trolley" in output, output)
    return _verify_release(device, "new")


def check_revert(device: GuestDevice):
    device.run("flawd revert")
    return _verify_release(device, "old")


def check_gpu_install_without_gpu(device: GuestDevice):
    status, output = _install_without_bytecode(device, "gpu")
    require_condition(
        status == 1 and "cannot use the GPU" in output and "user flawd" in output, output
    )
    require_condition("no NVIDIA device" in output, output)
    return _verify_release(device, "gpu")


def check_doctor_in_sandbox(device: GuestDevice):
    """Check device nodes that root can open but the service cannot, by its groups or its unit."""

    def format_checks(part: str) -> str:
        return " ".join(
            f"{check['level']}: {check['found']}" for check in checks if check["part"] == part
        )

    device.run("""
        mknod -m660 /dev/nvidia0 c 1 3; chgrp render /dev/nvidia0
        mknod -m660 /dev/nvmap c 1 3; chgrp disk /dev/nvmap
    """)
    checks = device.run_doctor()
    identity = format_checks("GPU test")
    require_condition("user flawd" in identity and "system calls filtered" in identity, identity)
    require_condition(
        format_checks("GPU") == "fault: may not open /dev/nvmap", format_checks("GPU")
    )
    port = next(check["part"] for check in checks if check["part"].startswith("port /dev/serial"))
    require_condition(format_checks(port).startswith("ok"), format_checks(port))

    device.run("rm /dev/nvmap; mknod -m666 /dev/nvmap c 188 0")
    _write_drop_in(device, "DeviceAllow=")
    checks = device.run_doctor()
    _write_drop_in(device, "")
    require_condition(
        format_checks("GPU") == "fault: may not open /dev/nvmap",
        f"with an empty DeviceAllow: {format_checks('GPU')}",
    )
    require_condition(
        format_checks(port).startswith("fault"), f"with an empty DeviceAllow: {format_checks(port)}"
    )
    device.run("rm /dev/nvidia0 /dev/nvmap; test -d /run/flawd")
    return {"probe": identity}


def check_revert_of_broken_install(device: GuestDevice):
    device.run("rm -r /opt/flawd/lib")
    require_condition(
        device.try_command("systemctl restart flawd")[0],
        "the service started without /opt/flawd/lib",
    )
    device.run("flawd-revert")
    return _verify_release(device, "old")


STEPS = (
    check_old_install,
    check_failed_upgrade_rollback,
    check_upgrade,
    check_revert,
    check_gpu_install_without_gpu,
    check_doctor_in_sandbox,
    check_revert_of_broken_install,
)
