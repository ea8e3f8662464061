"""Kills a run with SIGKILL again and again, and checks that it ends exactly as an uninterrupted one does.

python scripts/kill_and_resume.py --kills 20 RECIPE_OR_FILE checkpoint.every=1 [key=value ...]
"""

import argparse
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from safetensors.numpy import load_file

from gspo_trainer.storage.atomic import PARTIAL
from gspo_trainer.storage.run_folder import LOGS, RunFolder

VARYING = ("time/", "speed/", "memory/")


def start(arguments: list[str], folder: Path) -> subprocess.Popen[str]:
    """Returns when the run is past loading."""
    command = [sys.executable, "-u", "-m", "gspo_trainer", *arguments, f"output_dir={folder}"]
    process = subprocess.Popen(command, stdout=subprocess.PIPE, text=True)
    assert process.stdout
    for line in process.stdout:
        if line.startswith("Folder"):
            break
    return process


def finish(process: subprocess.Popen[str]) -> None:
    process.communicate()
    if process.returncode:
        sys.exit(f"The run failed with status {process.returncode}.")


def is_saving(folder: Path) -> bool:
    return any(folder.glob(f"checkpoints/*{PARTIAL}"))


def outcome(folder: Path) -> dict[str, object]:
    run = RunFolder(folder)
    logs = {
        log: [{name: value for name, value in row.items() if not name.startswith(VARYING)} for row in run.rows(log)]
        for log in LOGS
    }
    last_checkpoint = list(run.saved_steps().values())[-1]
    tensors = [*run.final.rglob("*.safetensors"), *last_checkpoint.glob("*.safetensors")]
    return logs | {str(path.relative_to(folder)): _tensor_bytes(path) for path in tensors}


def _tensor_bytes(file: Path) -> dict[str, bytes]:
    """Not the file's, whose header lists its entries in any order."""
    return {name: tensor.tobytes() for name, tensor in load_file(file).items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("arguments", nargs="+", help="for gspo-train")
    options = parser.parse_args()
    chance = random.Random(options.seed)
    with tempfile.TemporaryDirectory() as scratch:
        whole, killed = Path(scratch, "whole"), Path(scratch, "killed")
        finish(start(options.arguments, whole))
        seconds = sum(row.get("time/step", 0) for row in RunFolder(whole).rows("metrics.jsonl"))
        in_saves = 0
        for kill in range(options.kills):
            process = start(options.arguments, killed)
            time.sleep(chance.uniform(0, seconds / options.kills))
            while kill % 3 == 1 and process.poll() is None and not is_saving(killed):
                time.sleep(0.0002)
            if process.poll() is not None:
                sys.exit(f"The run ended after {kill} kills. Give it more steps.")
            process.kill()
            process.communicate()
            in_saves += is_saving(killed)
            print(f"kill {kill + 1}: checkpoints at {list(RunFolder(killed).saved_steps())}", flush=True)
        finish(start(options.arguments, killed))
        expected, found = outcome(whole), outcome(killed)
    if different := [name for name in expected | found if expected.get(name) != found.get(name)]:
        sys.exit(f"Different: {', '.join(different)}")
    print(f"Weights, optimizer state and logs are identical after {options.kills} kills, {in_saves} of them in a save.")


if __name__ == "__main__":
    main()
