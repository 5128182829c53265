import argparse
import math
import os
import pkgutil
from datetime import timedelta

import task
import torch
import torchft

parser = argparse.ArgumentParser()
parser.add_argument("group", type=pkgutil.resolve_name, help="a class, like torchft.ProcessGroupGloo")
parser.add_argument("--replica", type=int, required=True)
parser.add_argument("--steps", type=int, default=math.inf)
options = parser.parse_args()
print("pid", os.getpid(), flush=True)

model = task.network()
manager = torchft.Manager(
    options.group(timeout=timedelta(seconds=20)),
    load_state_dict=model.load_state_dict,
    state_dict=model.state_dict,
    min_replica_size=2,
    replica_id=f"replica{options.replica}",
    quorum_timeout=timedelta(minutes=5),
)
parallel = torchft.DistributedDataParallel(manager, model)
optimizer = torchft.Optimizer(manager, torch.optim.SGD(model.parameters(), lr=0.5))
batches = list(torch.utils.data.DataLoader(task.dataset(), task.BATCH))

while (step := manager.current_step()) < options.steps:
    optimizer.zero_grad()
    loss = task.loss_of(parallel, batches[(2 * step + options.replica) % len(batches)])
    loss.backward()
    optimizer.step()
    if not manager.errored() and manager.current_step() > step:
        task.report(loss.detach(), model)
        weights = sum(each.detach().double().sum().item() for each in model.parameters())
        print(
            f"step {manager.current_step()} of {manager.num_participants()} replicas left weights {weights}", flush=True
        )
manager.shutdown()
