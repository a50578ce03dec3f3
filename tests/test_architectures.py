"""Whole models from other libraries, unmodified."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import qat_harness as qh
from tests.helpers import Lambda, assert_parity, call, error, quantized, runtime_ops, tensors


def vision(library, name, size=64, **options):
    def make():
        module = pytest.importorskip(library)
        create = module.create_model if library == "timm" else module.models.get_model
        return create(name, num_classes=10, **options), torch.randn(4, 3, size, size)

    return make


def language(model, config, **options):
    def make():
        transformers = pytest.importorskip("transformers")
        sizes = {"vocab_size": 100, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
        inputs = {"input_ids": torch.randint(3, 100, (2, 12)), "attention_mask": torch.ones(2, 12, dtype=torch.long)}
        inputs["attention_mask"][1, 9:] = 0
        return getattr(transformers, model)(getattr(transformers, config)(**sizes, **options)), inputs

    return make


def unet():
    def block(inputs, outputs):
        return nn.Sequential(nn.Conv2d(inputs, outputs, 3, padding=1), nn.BatchNorm2d(outputs), nn.ReLU(True))

    def forward(self, x):
        skip = self.down(x)
        return self.head(self.merge(torch.cat([self.up(self.middle(F.max_pool2d(skip, 2))), skip], 1)))

    parts = {"down": block(3, 8), "middle": block(8, 16), "up": nn.ConvTranspose2d(16, 8, 2, 2), "merge": block(16, 8)}
    return Lambda(forward, **parts, head=nn.Conv2d(8, 2, 1)), torch.randn(2, 3, 16, 16)


def tagger():
    parts = {"embed": nn.Embedding(50, 8), "lstm": nn.LSTM(8, 8, 2, batch_first=True, bidirectional=True)}
    model = Lambda(lambda s, ids: s.tag(s.lstm(s.embed(ids))[0]).log_softmax(-1), **parts, tag=nn.Linear(16, 5))
    return model, torch.randint(50, (3, 7))


MODELS = {
    "resnet18": vision("torchvision", "resnet18"),
    "mobilenet_v2": vision("torchvision", "mobilenet_v2"),
    "mobilenet_v3_small": vision("torchvision", "mobilenet_v3_small"),
    "efficientnet_b0": vision("torchvision", "efficientnet_b0"),
    "vit": vision("timm", "vit_tiny_patch16_224", img_size=64, depth=2),
    "gpt2": language("GPT2LMHeadModel", "GPT2Config", use_cache=False),
    "bert": language("BertForSequenceClassification", "BertConfig", intermediate_size=64),
    "llama": language("LlamaForCausalLM", "LlamaConfig", intermediate_size=64, use_cache=False),
    "unet": unet,
    "tagger": tagger,
}


def settle(model, inputs):
    """Gives each BatchNorm statistics that fit, and gains under which rounding errors do not grow with depth."""
    norms = [each for each in model.modules() if isinstance(each, nn.BatchNorm2d)]
    for norm in norms:
        norm.momentum = 1.0
        nn.init.uniform_(norm.weight, 0.2, 0.5)
        nn.init.uniform_(norm.bias, 0.5, 1)
    with torch.no_grad():
        call(model.train(), inputs)
    for norm in norms:
        norm.momentum = 0.0
        norm.running_var += norm.running_mean**2


def exercise(make, folder):
    model, inputs = make()
    settle(model, inputs)
    fresh = copy.deepcopy(model).eval()
    quantized(model, inputs)
    assert 0 < error(tensors(call(model, inputs))[0], tensors(call(fresh, inputs))[0]) < 0.25
    optimizer = torch.optim.SGD(model.parameters(), 1e-5)
    tensors(call(model.train(), inputs))[0].square().mean().backward()
    assert all(each.grad.isfinite().all() for each in model.parameters() if each.grad is not None)
    optimizer.step()
    qh.save(model.eval(), folder / "model.pt")
    loaded = qh.load(folder / "model.pt", fresh)
    assert torch.equal(tensors(call(loaded, inputs))[0], tensors(call(model, inputs))[0])
    assert error(tensors(call(qh.convert(loaded), inputs))[0], tensors(call(model, inputs))[0]) < 0.04
    # In a deep model, one value on a rounding tie spreads until the two differ by about the rounding noise itself.
    return model, runtime_ops(assert_parity(loaded, inputs, folder, tolerance=0.04))


@pytest.mark.parametrize("name", MODELS)
def test_quantizes_trains_reloads_and_exports(name, tmp_path):
    model, ops = exercise(MODELS[name], tmp_path)
    assert ops["QLinearConv"] == sum(isinstance(each, nn.Conv2d) for each in model.modules())
    gated = sum(name.endswith("down_proj") for name, _ in model.named_modules())  # whose inputs stay float
    assert ops["QGemm"] >= sum(isinstance(each, nn.Linear) for each in model.modules()) - gated
    assert not ops["Conv"] + ops["FusedConv"] and ops["Gemm"] + ops["FusedGemm"] <= gated
