"""Train a small Faster R-CNN on images of many sizes, and score it with torchmetrics."""

from functools import partial

import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset
from torchmetrics.detection import MeanAveragePrecision
from torchvision import tv_tensors
from torchvision.models.detection import FasterRCNN
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.ops import Conv2dNormActivation
from torchvision.transforms import v2

import transferable as tr

TO_FLOAT = v2.ToDtype(torch.float32, scale=True)
AUGMENT = v2.Compose([v2.RandomHorizontalFlip(), v2.RandomVerticalFlip(), TO_FLOAT])
# A sample is (image, target). A detector wants a list of each, with nothing stacked.
COLLATE = partial(tr.collate, keep={0: tr.Keep.LIST, 1: tr.Keep.LIST})


class Rectangles(Dataset):
    """Noise with up to two rectangles on it. The label is the colour: 1 is green, 2 is blue."""

    def __init__(self, ids, transform):
        self.ids, self.transform = ids, transform

    def __len__(self):
        return len(self.ids)

    def __getitem__(self, index):
        image_id = self.ids[index]
        randint = partial(torch.randint, generator=torch.Generator().manual_seed(image_id))
        size, count = randint(52, 65, (2,)).tolist(), image_id % 3
        image = randint(64, (3, *size), dtype=torch.uint8)
        corners, labels = randint(28, (count, 2)), randint(1, 3, (count,))
        boxes = torch.cat([corners, corners + randint(14, 24, (count, 2))], dim=1)
        for (left, top, right, bottom), label in zip(boxes, labels, strict=True):
            image[label, top:bottom, left:right] = 255
        boxes = tv_tensors.BoundingBoxes(boxes.float(), format="XYXY", canvas_size=size)
        target = {"boxes": boxes, "labels": labels, "image_id": image_id}
        return self.transform(tv_tensors.Image(image), target)


class Backbone(nn.Sequential):
    out_channels = 16


def make_detector():
    return FasterRCNN(
        Backbone(*(Conv2dNormActivation(n, 16, stride=2) for n in (3, 16, 16))),
        num_classes=3,
        min_size=64,
        max_size=64,
        rpn_anchor_generator=AnchorGenerator(sizes=((20,),), aspect_ratios=((1.0,),)),
        box_batch_size_per_image=16,
    )


def train(model, data, device):
    """One pass over the data. Returns each of the detector's losses, with a value for each step."""
    loader = DataLoader(data, 4, shuffle=True, num_workers=2, collate_fn=COLLATE)
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-3)
    history = []
    model.train()
    for images, targets in tr.prefetch(loader, device):
        losses = model(images, targets)
        optimizer.zero_grad()
        torch.stack([*losses.values()]).sum().backward()
        optimizer.step()
        history.append(tr.detach(losses))
    return tr.collate(history)


@torch.no_grad()
def predict(model, data, device):
    """The predictions and the targets, on the host, with one dict for each image."""
    loader = DataLoader(data, 4, num_workers=2, collate_fn=COLLATE)
    results = []
    model.eval()
    for images, targets in tr.prefetch(loader, device):
        # Rows says that the list has an item per image, so that concat chains it.
        results.append(tr.transfer((tr.Rows(model(images)), targets), "cpu"))
    return tr.concat(results)


def main(device):
    torch.manual_seed(0)
    model = make_detector().to(device)
    history = train(model, Rectangles(range(240), AUGMENT), device)
    for name, values in history.items():
        print(f"{name:17} {values[:5].mean():.3f} -> {values[-5:].mean():.3f}")

    predictions, targets = predict(model, Rectangles(range(240, 262), TO_FLOAT), device)
    scores = MeanAveragePrecision()(predictions, targets)
    print(f"mAP@50 on {len(targets)} new images: {scores['map_50']:.2f}")
    return history, predictions, targets, scores


if __name__ == "__main__":
    main(torch.accelerator.current_accelerator() if torch.accelerator.is_available() else "cpu")
