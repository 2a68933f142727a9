"""A classifier under Lightning, with its sanity check, validation, logger and checkpoint."""

import lightning
import torch
import torchvision
from torch.nn import functional
from torch.utils.data import DataLoader, TensorDataset


class Classifier(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.network = torchvision.models.resnet18(num_classes=10)

    def loss(self, images, labels):
        return functional.cross_entropy(self.network(functional.interpolate(images, size=256)), labels)

    def training_step(self, batch, _):
        loss = self.loss(*batch)
        self.log("loss", loss)
        return loss

    def validation_step(self, batch, _):
        self.log("validation_loss", self.loss(*batch))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01, momentum=0.9)


def loader(batches):
    samples = 256 * batches
    return DataLoader(TensorDataset(torch.randn(samples, 3, 16, 16), torch.randint(10, (samples,))), batch_size=256)


trainer = lightning.Trainer(max_epochs=1, precision="bf16-mixed", default_root_dir="out", enable_progress_bar=False)
trainer.fit(Classifier(), loader(30), loader(5))
