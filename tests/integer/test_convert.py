import copy
from itertools import pairwise

import pytest
import torch
from torch import nn

import qat_harness as qh
from qat_harness.errors import CalibrationError, CheckpointError, ExportError
from qat_harness.integer import conv, gemm, legacy_kernels
from tests import layer_cases, operation_cases
from tests.helpers import Lambda, Residual, call, error, images, quantized, tensors


def mlp(*widths):
    layers = [each for pair in pairwise(widths) for each in (nn.Linear(*pair), nn.ReLU())]
    return nn.Sequential(*layers[:-1])


def kernels(model):
    return qh.describe(model).dropna(subset="kernel").set_index("name").kernel.to_dict()


def assert_converts(model, inputs, tolerance=5e-3):
    expected = tensors(call(model, inputs))
    converted = qh.convert(model)
    for found, wanted in zip(tensors(call(converted, inputs)), expected, strict=True):
        assert error(found, wanted) <= tolerance
    assert all(map(torch.equal, tensors(call(model, inputs)), expected))
    return converted


@pytest.mark.parametrize("case", operation_cases.CASES)
def test_each_operation_converts(case):
    assert_converts(quantized(operation_cases.between_convs(operation_cases.CASES[case][0]), x := images() * 6), x)


@pytest.mark.parametrize("case", layer_cases.CASES)
def test_each_layer_converts_and_reloads(case, tmp_path):
    model, inputs = layer_cases.CASES[case]()
    fresh = copy.deepcopy(model)
    converted = assert_converts(quantized(model, inputs), inputs)
    qh.save(converted, tmp_path / "model.pt")
    assert torch.equal(*(tensors(call(each, inputs))[0] for each in (qh.load(tmp_path / "model.pt", fresh), converted)))


def test_a_converted_linears_own_arithmetic_is_not_taken_for_its_parents():
    def gated(self, x):
        x = self.gate(x).sigmoid() * self.up(x).to(self.up.weight.dtype)
        return self.down(x + self.side(x))

    parts = {name: nn.Linear(16, 16) for name in ("gate", "up", "side", "down")}
    model = quantized(Lambda(gated, **parts), x := torch.randn(32, 16))
    assert {site.op for site in model._quant_plan.sites} == {"mul", "add"}
    assert_converts(model, x)


SETTINGS = [
    "num_bits=8",
    "num_bits=7 target=layers",
    "num_bits=4 weight.axis=null activation.symmetric=false",
    "num_bits=2 weight.narrow_range=false",
    "num_bits=12",
    "weight.symmetric=false activation.symmetric=false",
    "weight.symmetric=false weight.unsigned=true weight.axis=1",
    "activation.dynamic=true activation.symmetric=false",
    "activation.dynamic=true activation.block_size=-1",
    "num_bits=4 weight.block_size=8 weight.symmetric=false activation.enabled=false",
    "activation.axis=1",
]


@pytest.mark.parametrize("setting", SETTINGS)
@pytest.mark.parametrize("pattern", [None, "m4n2_1d", "block8x1"])
def test_each_setting_converts_dense_or_pruned(setting, pattern):
    model = Residual() if pattern is None else qh.prune(Residual(), pattern)
    converted = assert_converts(quantized(model, x := images(), *setting.split()), x)
    assert not any(
        each.ndim > 1 and each.is_floating_point() and each.numel() > 700 for each in converted.state_dict().values()
    )
    stored = qh.describe(converted).set_index("name").pattern.fillna("dense")["conv1.weight"]
    assert stored == {None: "dense", "m4n2_1d": "2:4", "block8x1": "block"}[pattern]


def test_linear_is_the_int64_arithmetic_and_a_float_layer_stays_plain():
    model, x = mlp(16, 8, 4), torch.randn(5, 16)
    converted = qh.convert(quantized(model, x, "target=layers", "rules=[{match: '2', enabled: false}]"))
    scales = model[0].input_quantizer.amax / 127, model[0].weight_quantizer.amax / 127
    sums = (x / scales[0]).round().long() @ (model[0].weight / scales[1][:, None]).round().long().T
    assert torch.equal(converted[0](x), sums * (scales[0] * scales[1]) + model[0].bias)
    assert type(converted[2]) is nn.Linear and list(kernels(converted)) == ["0.weight"]


def test_convs_use_the_int8_kernel_where_it_is_exact():
    if conv.largest_exact_code() < 64:
        pytest.skip("this build has no int8 convolution")
    converted = assert_converts(quantized(Residual(), x := images(), "weight.num_bits=7"), x)
    assert kernels(converted)["conv1.weight"] == "oneDNN int8 conv"
    with torch.profiler.profile() as profile:
        converted(x)
    assert sum(event.name == "onednn::qconv_pointwise" for event in profile.events()) == 3


@pytest.mark.parametrize("make", [lambda: (mlp(16, 32, 8), torch.randn(6, 16)), lambda: (Residual(), images())])
@pytest.mark.parametrize("setting", ["num_bits=8", "num_bits=4", "activation.dynamic=true"])
def test_survives_save_export_and_torchscript(make, setting, tmp_path):
    model, x = make()
    fresh = copy.deepcopy(model)
    converted, other = qh.convert(quantized(qh.prune(model), x, setting)), torch.randn_like(x)
    qh.save(converted, tmp_path / "first.pt")
    qh.save(loaded := qh.load(tmp_path / "first.pt", fresh), tmp_path / "second.pt")
    assert (tmp_path / "first.pt").read_bytes() == (tmp_path / "second.pt").read_bytes()
    torch.export.save(torch.export.export(converted, (x,)), tmp_path / "model.pt2")
    torch.jit.save(torch.jit.trace(converted, x), tmp_path / "traced.pt")
    forms = [
        loaded,
        copy.deepcopy(converted),
        torch.export.load(tmp_path / "model.pt2").module(),
        torch.jit.load(tmp_path / "traced.pt"),
    ]
    if isinstance(model, Residual):
        with pytest.raises(ExportError, match=r"torch\.jit\.trace"):
            torch.jit.script(converted)
    else:
        torch.jit.save(torch.jit.script(converted), tmp_path / "scripted.pt")
        forms.append(torch.jit.load(tmp_path / "scripted.pt"))
        assert "_int_mm" in str(forms[-1].inlined_graph)
    for form in forms:
        assert torch.equal(form(other), converted(other))


@pytest.mark.parametrize(("pattern", "bits", "limit"), [(None, 8, 0.27), ("m4n2_1d", 8, 0.18), (None, 4, 0.15)])
def test_the_saved_file_is_small(pattern, bits, limit, tmp_path):
    model = mlp(1024, 1024, 1024)
    torch.save(model.state_dict(), tmp_path / "float.pt")
    quantized(model if pattern is None else qh.prune(model, pattern), torch.randn(4, 1024), f"num_bits={bits}")
    qh.save(qh.convert(model), tmp_path / "model.pt")
    assert (tmp_path / "model.pt").stat().st_size <= limit * (tmp_path / "float.pt").stat().st_size


@pytest.mark.parametrize(
    ("pattern", "setting", "kernel"),
    [
        ("block1x4", "weight.num_bits=7", "FBGEMM"),
        ("block1x4", "weight.num_bits=7 weight.axis=null activation.symmetric=false", "FBGEMM"),
        ("block1x4", "num_bits=8", "block-sparse"),
        ("block1x4", "activation.dynamic=true activation.symmetric=false", "QNNPACK"),
        ("block8x1", "num_bits=8", "int"),
        ("block1x4", "weight.symmetric=false", "int"),
    ],
)
def test_block_sparse_equals_dense_within_one_output_step(pattern, setting, kernel):
    model, x, engine = (
        qh.prune(mlp(4103, 21, 5), pattern, fraction=0.7),
        torch.randn(9, 4103),
        torch.backends.quantized.engine,
    )
    converted = qh.convert(quantized(model, x, *setting.split()))
    assert kernel in kernels(converted)["0.weight"]
    following, expected = model[2].input_quantizer, model[0](x).relu()
    step = 1e-5 if following.amax is None else following.grid().scale
    found = converted[0](x).relu()
    assert (following(found) - following(expected)).abs().max() <= 1.001 * max(step, 1e-5) and error(
        found, expected
    ) < 0.02
    assert torch.backends.quantized.engine == engine


def test_without_sparse_kernels_or_a_compiler_the_result_is_the_same(monkeypatch):
    model, x = qh.prune(mlp(32, 16, 4), "block1x4"), torch.randn(5, 32)
    expected = qh.convert(quantized(model, x, "activation.dynamic=true"))(x)
    monkeypatch.delattr(legacy_kernels.torch, "_make_per_channel_quantized_tensor")
    monkeypatch.setattr(gemm, "library", lambda: None)
    converted = qh.convert(model)
    assert "sparse" not in kernels(converted)["0.weight"] and torch.equal(converted(x), expected)


def test_a_weight_that_other_code_reads_stays():
    model = Lambda(lambda s, ids: s.embed(ids) @ s.embed.weight.T, embed=nn.Embedding(10, 4))
    assert_converts(quantized(model, ids := torch.arange(10)), ids)


def test_mistakes_are_named(tmp_path):
    with pytest.raises(ExportError, match=r"qh\.quantize"):
        qh.convert(mlp(4, 4))
    with pytest.raises(CalibrationError, match="calibrate"):
        qh.convert(qh.quantize(mlp(4, 4), "int8_per_channel", torch.randn(2, 4)))
    qh.save(qh.convert(quantized(mlp(4, 4), torch.randn(2, 4))), tmp_path / "model.pt")
    with pytest.raises(CheckpointError, match="another shape"):
        qh.load(tmp_path / "model.pt", mlp(4, 5))
    with pytest.raises(ExportError, match="CUDA GPU"):
        qh.convert(qh.prune(mlp(16, 16)), semi_structured=True)
