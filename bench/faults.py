"""Run the fault injection campaign on the real daemon: python -m bench.faults [KILL_COUNT]"""

import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from bench.figures import print_metrics
from testkit.fault_injection import run_campaign

if __name__ == "__main__":
    with TemporaryDirectory() as temporary_directory:
        metrics = run_campaign(Path(temporary_directory), int(sys.argv[1]) if sys.argv[1:] else 200)
    print_metrics(**metrics)
    sys.exit(any(metrics["failures"].values()))
