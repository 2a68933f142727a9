import sys

import lightning
import tiny
import torch


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.model = tiny.model()

    def training_step(self, tokens):
        loss = tiny.loss(self.model(tokens), tokens)
        self.log("loss", loss, sync_dist=True)
        return loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


trainer = lightning.Trainer(strategy=sys.argv[1], precision="bf16-mixed", max_steps=6, enable_progress_bar=False)
trainer.fit(Module(), torch.utils.data.DataLoader(tiny.tokens(1024, device="cpu"), batch_size=8))
