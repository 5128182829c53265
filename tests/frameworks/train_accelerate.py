import task
import torch
from accelerate import Accelerator

accelerator = Accelerator(cpu=True)
model = task.network()
optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
loader = torch.utils.data.DataLoader(task.dataset(), task.BATCH, shuffle=True)
model, optimizer, loader = accelerator.prepare(model, optimizer, loader)

for batch in loader:
    loss = task.loss_of(model, batch)
    accelerator.backward(loss)
    optimizer.step()
    optimizer.zero_grad()
    mean = accelerator.gather(loss.detach()).mean()
    if accelerator.is_main_process:
        task.report(mean, model)

accelerator.save_state("checkpoint")
accelerator.wait_for_everyone()
accelerator.load_state("checkpoint")
accelerator.end_training()
