import argparse
import pkgutil

import ray
import task
import torch
from ray.util import collective


@ray.remote
class Worker:
    def train(self, rank):
        model = task.network()
        optimizer = torch.optim.SGD(model.parameters(), lr=0.25)
        losses = []
        for batch in torch.utils.data.DataLoader(
            task.dataset(), task.BATCH, sampler=range(rank, len(task.dataset()), 2)
        ):
            loss = task.loss_of(model, batch)
            loss.backward()
            for weights in model.parameters():
                collective.allreduce(weights.grad, "gradients")
            optimizer.step()
            optimizer.zero_grad()
            losses.append(loss.item())
        collective.destroy_collective_group("gradients")
        return losses


parser = argparse.ArgumentParser()
parser.add_argument("--backend", type=pkgutil.resolve_name, help="a constant that names one, in place of Gloo")
backend = parser.parse_args().backend or "gloo"

ray.init(num_cpus=2, include_dashboard=False, object_store_memory=100 << 20)
workers = [Worker.remote() for _ in range(2)]
collective.create_collective_group(workers, 2, [0, 1], backend=backend, group_name="gradients")
losses, _ = ray.get([worker.train.remote(rank) for rank, worker in enumerate(workers)])
for loss in losses:
    task.report(loss, task.network())
