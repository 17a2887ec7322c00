"""Checks that 10,000 training steps do not grow the process. Run it by hand, on Linux.

python tests/soak_training.py [KEY=VALUE ...]
"""

import os
import sys
import tempfile
from pathlib import Path

from asrloss.data._synthesis import synthesise_corpus
from asrloss.evaluation._experiment import train_and_test
from asrloss.training._config_file import load_config

EPOCHS, STEPS_AN_EPOCH = 50, 200
# Allocators and caches settle in the first steps.
SETTLED_EPOCHS = 5
ALLOWED_MB = 5
SETTINGS = [
    *("criterion=lfmmi", "lfmmi.lm=learned", "lfmmi.ctc_weight=0.1", "augment.time_masks=2"),
    *("model.channels=8", "model.layers=1", "data.max_duration=0.1", f"epochs={EPOCHS}"),
]


def resident_mb():
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE") / 2**20


def main():
    sizes = []

    def report(line):
        if line.startswith("epoch"):
            sizes.append(resident_mb())
            print(f"step {len(sizes) * STEPS_AN_EPOCH:>5}  {sizes[-1]:.1f} MB", flush=True)

    with tempfile.TemporaryDirectory() as folder:
        voices = {"train": (10, STEPS_AN_EPOCH // 10), "dev": (1, 2), "test": (1, 2)}
        synthesise_corpus(Path(folder, "corpus"), voices)
        places = [f"{key}={folder}/{key}" for key in ("corpus", "cache", "out")]
        train_and_test(load_config("demo", [*SETTINGS, *places, *sys.argv[1:]]), report)
    settled = max(sizes[:SETTLED_EPOCHS])
    growth = max(sizes[SETTLED_EPOCHS:]) - settled
    print(f"Growth after step {SETTLED_EPOCHS * STEPS_AN_EPOCH}: {growth:.1f} MB, on {settled:.0f}")
    return growth > ALLOWED_MB


if __name__ == "__main__":
    sys.exit(main())
