"""Does a search's memory grow with its trials? Run on Linux: python benchmarks/search_memory.py [TRIALS]"""

import re
import sys
import tempfile
import threading
import time
from pathlib import Path

import numpy as np
from timing import print_table

import keras_condnets as kc


def megabytes(field: str) -> float:
    return int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


def main(trials: int = 30) -> None:
    random, seen = np.random.default_rng(0), {}
    with tempfile.TemporaryDirectory() as scratch:
        data, out = Path(scratch, "noise.npz"), Path(scratch, "search")
        images = random.integers(0, 256, (96, 28, 28, 3), np.uint8)
        np.savez(data, image=images, label=np.arange(96) % 2, site=np.arange(96) % 3)
        search = {
            "data": {"source": data, "metadata": "site"},
            "model": {"from": "cifar_net", "normalization": "batch", "options": {"widths": [8, 8]}},
            "training": {"epochs": 1},
        }

        def watch() -> None:
            while len(seen) < trials:
                if (done := len(list(out.glob("trials/[!.]*.json")))) and done not in seen:
                    seen[done] = megabytes("VmRSS"), megabytes("VmHWM")
                time.sleep(0.1)

        threading.Thread(target=watch, daemon=True).start()
        board = kc.tuning.tune(search, out, trials=trials)
    if len(board.ranked) < trials:
        raise SystemExit("Not every trial ran to its end, so the figures would mean nothing.")
    rows = [
        (done, f"{now:.0f}", f"{now / seen[3][0]:.2f}", f"{peak:.0f}", f"{peak / seen[3][1]:.2f}")
        for done, (now, peak) in seen.items()
        if done in (1, 3, 10, 20, trials)
    ]
    print_table(["After trial", "Resident, MB", "Against trial 3", "Peak so far, MB", "Against trial 3"], rows)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
