"""The detection example, against the lists and loops of torchvision's own recipe."""

import pytest
import torch
from torch.testing import assert_close
from torch.utils.data import DataLoader
from torchmetrics.detection import MeanAveragePrecision
from torchvision import tv_tensors

from docs.examples.workflows import detection as example

# Threads may add gradients up in any order, and training would magnify the difference.
pytestmark = pytest.mark.usefixtures("one_thread")


def unzip(samples):
    return [image for image, _ in samples], [target for _, target in samples]


def train_by_hand(model, data):
    optimizer, history = torch.optim.AdamW(model.parameters(), lr=2e-3), {}
    for images, targets in DataLoader(data, 4, shuffle=True, num_workers=2, collate_fn=unzip):
        losses = model(images, targets)
        optimizer.zero_grad()
        sum(losses.values()).backward()
        optimizer.step()
        for name, loss in losses.items():
            history.setdefault(name, []).append(loss.item())
    return {name: torch.tensor(values) for name, values in history.items()}


@torch.no_grad()
def predict_by_hand(model, data):
    model.eval()
    predictions, targets, metric = [], [], MeanAveragePrecision()
    for images, truths in DataLoader(data, 4, collate_fn=unzip):
        outputs = model(images)
        metric.update(outputs, truths)
        predictions += outputs
        targets += truths
    return predictions, targets, metric.compute()


def test_the_losses_predictions_and_scores_equal_those_made_by_hand():
    history, predictions, targets, scores = example.main("cpu")
    torch.manual_seed(0)
    model = example.make_detector()
    expected_history = train_by_hand(model, example.Rectangles(range(240), example.AUGMENT))
    data = example.Rectangles(range(240, 262), example.TO_FLOAT)
    expected_predictions, expected_targets, expected_scores = predict_by_hand(model, data)

    sizes = [image.shape[1:] for image, _ in data]
    assert len(set(sizes[:4])) > 1
    assert {len(target["boxes"]) for target in expected_targets} == {0, 1, 2}
    assert len({len(prediction["boxes"]) for prediction in expected_predictions}) > 1
    assert expected_scores["map_50"] > 0.2

    assert_close(history, expected_history)
    assert_close(predictions, expected_predictions)
    assert_close(targets, expected_targets)
    assert_close(scores, expected_scores)
    assert {type(target["boxes"]) for target in targets} == {tv_tensors.BoundingBoxes}
    assert [tuple(target["boxes"].canvas_size) for target in targets] == sizes
