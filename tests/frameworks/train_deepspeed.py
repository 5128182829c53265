import argparse

import deepspeed
import task
import torch

parser = argparse.ArgumentParser()
parser.add_argument("--stage", type=int, required=True, help="of ZeRO")
parser.add_argument("--local_rank", help="which DeepSpeed's launcher passes")
config = {"train_micro_batch_size_per_gpu": task.BATCH, "zero_optimization": {"stage": parser.parse_args().stage}}

model = task.network()
optimizer = torch.optim.AdamW(model.parameters(), lr=0.002)
engine, _, loader, _ = deepspeed.initialize(
    model=model, optimizer=optimizer, training_data=task.dataset(), config=config
)

for batch in loader:
    loss = task.loss_of(engine, batch)
    engine.backward(loss)
    engine.step()
    if engine.global_rank == 0:
        task.report(loss.detach(), model)

engine.save_checkpoint("checkpoint")
deepspeed.comm.destroy_process_group()
