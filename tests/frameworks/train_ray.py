from pathlib import Path

import ray.train.torch
import task
import torch


def train():
    model = ray.train.torch.prepare_model(task.network())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
    losses = []
    for batch in ray.train.torch.prepare_data_loader(torch.utils.data.DataLoader(task.dataset(), task.BATCH)):
        loss = task.loss_of(model, batch)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    if ray.train.get_context().get_world_rank() == 0:
        torch.save(losses, folder / "losses")


folder = Path.cwd()
ray.init(num_cpus=2, include_dashboard=False, object_store_memory=100 << 20)
ray.train.torch.TorchTrainer(
    train,
    scaling_config=ray.train.ScalingConfig(num_workers=2),
    run_config=ray.train.RunConfig(storage_path=str(folder)),
).fit()
for loss in torch.load(folder / "losses"):
    task.report(loss, task.network())
