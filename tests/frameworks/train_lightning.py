import lightning
import task
import torch


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.network = task.network()

    def training_step(self, batch):
        loss = task.loss_of(self.network, batch)
        self.log("loss", loss, sync_dist=True)
        mean = self.all_gather(loss).mean()
        if self.trainer.is_global_zero:
            task.report(mean, self)
        return loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.5)


trainer = lightning.Trainer(accelerator="cpu", devices=2, strategy="ddp", max_epochs=1, enable_progress_bar=False)
trainer.fit(Module(), torch.utils.data.DataLoader(task.dataset(), task.BATCH))
