"""Training torchvision's Mask R-CNN, whose proposals, samples and NMS all have sizes that depend on values."""

import torch
from torchvision.models.detection import maskrcnn_resnet50_fpn

model = maskrcnn_resnet50_fpn(weights_backbone=None, num_classes=5).cuda()
optimizer = torch.optim.SGD(model.parameters(), lr=1e-4, momentum=0.9)
boxes = torch.tensor([[40.0, 60, 300, 400], [350, 200, 700, 640], [100, 500, 260, 760]], device="cuda")
target = {
    "boxes": boxes,
    "labels": torch.tensor([1, 2, 4], device="cuda"),
    "masks": torch.ones(3, 800, 800, dtype=torch.uint8, device="cuda"),
}
for _ in range(25):
    losses = model([torch.rand(3, 800, 800, device="cuda") for _ in range(4)], [target] * 4)
    optimizer.zero_grad()
    sum(losses.values()).backward()
    optimizer.step()
