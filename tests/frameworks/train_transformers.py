import os
import sys

import task
import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

torch.manual_seed(0)
model = GPT2LMHeadModel(GPT2Config(vocab_size=256, n_positions=16, n_embd=64, n_layer=2, n_head=2))
texts = [{"input_ids": text, "labels": text} for text in torch.randint(32, (2 * task.BATCH * task.STEPS, 16))]
arguments = TrainingArguments(
    "checkpoints",
    use_cpu=True,
    num_train_epochs=1,
    per_device_train_batch_size=task.BATCH,
    learning_rate=0.01,
    logging_steps=1,
    eval_strategy="epoch",
    disable_tqdm=True,
    report_to="none",
)
trainer = Trainer(model, arguments, train_dataset=texts, eval_dataset=texts[:5])
trainer.train()

if trainer.is_world_process_zero():
    for entry in trainer.state.log_history:
        if "loss" in entry:
            task.report(entry["loss"], model)

# On a busy machine, real Gloo can abort in Python's exit. It only gives the expected losses, so it skips that.
if "TUTTI_AS" not in os.environ:
    sys.stdout.flush()
    os._exit(0)
