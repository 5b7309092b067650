import subprocess
import sys


def run_revert(prefix):
    code = f"import sys; from edge.commands.cli import main; sys.prefix = {str(prefix)!r}; main()"
    return subprocess.run([sys.executable, "-c", code, "revert"], capture_output=True, text=True)


def test_revert_executes_release_script_or_reports_it_missing(tmp_path):
    process = run_revert(tmp_path)
    assert (process.returncode, "sudo flawd-revert" in process.stderr) == (2, True)
    script = tmp_path / "share/flawd/revert"
    script.parent.mkdir(parents=True)
    script.write_text("#!/bin/sh\nexit 7\n")
    script.chmod(0o755)
    assert run_revert(tmp_path).returncode == 7
