"""What a sweep costs: its time against one run's, its memory over 100 points, and the report on 1,000 results."""

import json
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

TRAIN = [sys.executable, str(Path(__file__).parents[1] / "train.py")]
PTQ = ["qat.epochs=0", "export=[]"]
GRID = ["quant.num_bits=8,6,4", "quant.weight.axis=null,0", "quant.activation.calibrator=max,mse"]


def timed(*command: str) -> float:
    began = time.perf_counter()
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - began


def cold(folder: Path) -> list[str]:
    return [f"output_dir={folder / 'out'}", f"cache_dir={folder / 'cache'}"]


def sharing(folder: Path) -> None:
    one = timed(*TRAIN, *PTQ, *cold(folder / "one"))
    twelve = timed(*TRAIN, "-m", *PTQ, *GRID, *cold(folder / "twelve"))
    print(f"one PTQ run {one:.0f} s, twelve {twelve:.0f} s: {twelve / one:.2f}×")


def report(folder: Path) -> None:
    """On copies of a real result, with other settings and scores."""
    result = json.loads(next((folder / "twelve").rglob("result.json")).read_text())
    for index in range(1000):
        result["config"] |= {"seed": index % 4, "calibration": {"batches": 1 + index // 4}}
        result["stages"]["ptq"]["test"] = random.gauss(0.87, 0.005)
        (folder / "many" / str(index)).mkdir(parents=True)
        (folder / "many" / str(index) / "result.json").write_text(json.dumps(result))
    seconds = timed(str(Path(sys.executable).with_name("qat-report")), str(folder / "many"))
    print(f"the report on 1,000 results: {seconds:.1f} s")


def memory(folder: Path) -> None:
    small = ["model=mlp", "dataset.train_size=256", "dataset.test_size=64", "train.epochs=1"]
    command = [*TRAIN, "-m", *small, "seed=range(25)", "quant.num_bits=8,6,4,3", *cold(folder / "long")]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as job:
        process = psutil.Process(job.pid)
        sizes = [process.memory_info().rss / 2**20 for line in job.stdout or () if line.startswith("done")]
    print(f"MiB after 10 points {sizes[9]:.0f}, after {len(sizes)} {sizes[-1]:.0f}: {sizes[-1] / sizes[9]:.2f}×")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        for measure in (sharing, report, memory):
            measure(Path(scratch))
