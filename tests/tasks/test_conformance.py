"""What every task in the table must do. A new task adds a model and a batch to `CASES`."""

import pytest
import torch
from torch import nn

from qat_harness.tasks import TASKS
from qat_harness.tasks.base import FileOutputs, outputs_by_name, task_named
from qat_harness.tasks.scoring import evaluate, score
from tests import drawn


def boxes():
    corners = torch.rand(12, 1, 2) * 8
    targets = [{"boxes": torch.cat([each, each + 16], 1), "labels": torch.tensor([1])} for each in corners]
    model = drawn.small_detr().eval()
    nn.init.normal_(model.bbox_predictor.layers[-1].weight)
    nn.init.normal_(model.bbox_predictor.layers[-1].bias)
    return model, (torch.rand(12, 3, 32, 32), targets)


def case(name):
    task, (model, batch) = task_named(name), CASES[name]()
    task.adapt_to(model)
    return task, model, batch


CASES = {
    "segmentation": lambda: (nn.Conv2d(3, 3, 1), (images := torch.randn(12, 3, 4, 5), images.argmax(1))),
    "detection": boxes,
    "classification": lambda: (nn.Linear(6, 4), (torch.randn(12, 6), torch.randint(4, (12,)))),
    "causal_lm": lambda: (nn.Embedding(9, 9), (tokens := torch.randint(9, (12, 5)), (tokens + 1) % 9)),
}
pytestmark = pytest.mark.parametrize("name", TASKS)


def test_training_on_its_loss_improves_its_metric(name):
    task, model, batch = case(name)
    before = evaluate(model, [batch], task)
    optimizer = torch.optim.Adam(model.parameters(), 0.02 if name == "detection" else 0.1)
    for _ in range(30):
        optimizer.zero_grad()
        task.training_loss(model, *task.split(batch))[0].backward()
        optimizer.step()
    after = evaluate(model, [batch], task)
    assert after > before if task.higher_is_better else after < before


def test_the_score_is_the_same_for_any_batches_and_for_a_files_list_of_outputs(name):
    task, model, batch = case(name)
    uneven = [[part[start:end] for part in batch] for start, end in ((0, 1), (1, 9), (9, 12))]
    with torch.no_grad():
        as_a_file = score(task, lambda inputs: FileOutputs(outputs_by_name(model(inputs))), uneven)
    assert as_a_file.value == pytest.approx(evaluate(model, [batch], task), rel=1e-6)


def test_a_model_agrees_with_itself_and_imitates_itself_best(name):
    (task, model, batch), (_, other, _) = case(name), case(name)
    with torch.no_grad():
        assert score(task, model, [batch], beside=other).agreement < score(task, model, [batch], model).agreement == 1
        inputs = task.split(batch)[0]
        own, others = (task.output_of(inputs, each(inputs)) for each in (model, other))
    assert abs(task.imitation_loss(own, own, 2.0)) < 1e-6 < task.imitation_loss(own, others, 2.0)
