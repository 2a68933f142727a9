"""A hand-written loop under accelerate, in mixed precision with a gradient scaler and clipping."""

import torch
from accelerate import Accelerator
from torch.utils.data import DataLoader, TensorDataset
from transformers import BertConfig, BertForSequenceClassification

accelerator = Accelerator(mixed_precision="fp16", gradient_accumulation_steps=2)
config = BertConfig(hidden_size=1024, intermediate_size=4096, num_hidden_layers=4, num_attention_heads=16)
model = BertForSequenceClassification(config)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)
loader = DataLoader(TensorDataset(torch.randint(30000, (3200, 512)), torch.randint(2, (3200,))), batch_size=64)
model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
model.train()
for ids, labels in loader:
    with accelerator.accumulate(model):
        accelerator.backward(model(ids, labels=labels).loss)
        if accelerator.sync_gradients:
            accelerator.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
accelerator.save_state("out")
