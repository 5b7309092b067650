"""Measure accuracy on the real trolley recordings: python -m bench.real_rail [--bundle FILE]"""

import sys

from bench.figures import print_metrics
from testkit.real_recordings import score_excerpts
from testkit.services import SHARED_DATA_DIRECTORY

if __name__ == "__main__":
    print_metrics(**score_excerpts(SHARED_DATA_DIRECTORY / "rail", *sys.argv[1:]))
