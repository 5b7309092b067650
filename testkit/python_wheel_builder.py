"""Small wheels for pip to install, in place of those that need a GPU or a long download."""

import zipfile
from pathlib import Path


def write_wheel(directory: Path, name, version, metadata=(), files=None):
    stem = f"{name.replace('-', '_')}-{version}"
    head = ["Metadata-Version: 2.1", f"Name: {name}", f"Version: {version}"]
    members = {
        f"{stem}.dist-info/METADATA": "\n".join([*head, *metadata, ""]),
        f"{stem}.dist-info/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        f"{stem}.dist-info/RECORD": "",
    }
    with zipfile.ZipFile(directory / f"{stem}-py3-none-any.whl", "w") as wheel:
        for member, content in (members | (files or {})).items():
            wheel.writestr(member, content)
