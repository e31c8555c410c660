"""A plain loop that starts its ranks: python loop.py FOLDER START_METHOD [FAULT]"""

import os
import sys
from pathlib import Path

FOLDER = Path(sys.argv[1])
(FOLDER / f"{os.getpid()}.pid").touch()
sys.path.insert(0, str(Path(__file__).parents[2]))

import copy
import json
import pickle
import signal
import time

import lightning as L
import lightning_fabric

from lightning_scalegnn import ScaleGNNFabricStrategy
from support import loops

METHOD = sys.argv[2]
FAULT = sys.argv[3] if len(sys.argv) > 3 else None


class SlowToWrite:
    def __reduce__(self):
        (FOLDER / "writing").touch()
        time.sleep(600)


def train(fabric):
    (FOLDER / f"{os.getpid()}.pid").touch()
    (FOLDER / f"rank {fabric.global_rank}.json").write_text(str(os.getpid()))
    model, optimizer = fabric.setup(*loops.built(seed=fabric.global_rank, table=True))
    losses = []
    for batch in fabric.setup_dataloaders(loops.sampled(batch_size=24)):
        losses.append(loops.step(fabric, model, optimizer, batch))
        if f"raise {fabric.global_rank}" == FAULT:
            raise KeyError("a rank's own fault")
        if f"kill {fabric.global_rank}" == FAULT:
            os.kill(os.getpid(), signal.SIGKILL)
        if f"leave {fabric.global_rank}" == FAULT:
            break
        if FAULT == "save slowly":
            fabric.save(FOLDER / "loop.ckpt", {"model": model, "steps": 1})
            fabric.save(FOLDER / "loop.ckpt", {"model": model, "steps": SlowToWrite()})
    if f"linger {fabric.global_rank}" == FAULT:  # as its last look at a large graph would
        fabric.strategy._loop.session.finish = lambda: time.sleep(12)
    pickle.dumps(copy.deepcopy(model))  # The wrapper holds the strategy, and that holds the launcher.
    return losses, model.state_dict()


def main():
    (FOLDER / "script.json").write_text(str(os.getpid()))
    package = lightning_fabric if METHOD == "fork" else L
    is_script = METHOD in ("popen", "cli", "mpi")
    options = {"process_group_backend": "mpi"} if METHOD == "mpi" else {"start_method": None if is_script else METHOD}
    fabric = package.Fabric(accelerator="cpu", devices=2, strategy=ScaleGNNFabricStrategy(**options))
    if is_script:
        if METHOD != "cli":
            fabric.launch()
        losses, weights = train(fabric)
    else:
        try:
            losses, weights = fabric.launch(train)
        except KeyError as error:
            sys.exit(f"The caller caught {error}.")
    if FAULT is None:
        total = float(weights["table.weight"].detach().sum())
        if fabric.is_global_zero:
            (FOLDER / "result.json").write_text(json.dumps([*losses, total]))


if __name__ == "__main__":
    main()
