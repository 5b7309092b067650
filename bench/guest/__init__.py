"""End-to-end checks of the installed service under systemd, in a Debian guest under QEMU."""
