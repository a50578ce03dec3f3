import pytest
import torch
import torch.nn.functional as F
from torch import nn

from qat_harness.compat.modelopt import conversion, tensor_quant
from qat_harness.compat.modelopt.nn import QuantModuleRegistry
from qat_harness.errors import ConfigError


@pytest.mark.parametrize(
    ("cls", "rank"), [(nn.BatchNorm1d, 1), (nn.BatchNorm2d, 2), (nn.BatchNorm3d, 3), (nn.SyncBatchNorm, 2)]
)
@pytest.mark.parametrize("attributes", [{"enable": False}, {}, {"axis": 1}])
def test_a_converted_batch_norm_is_bit_identical(cls, rank, attributes):
    norm, x = QuantModuleRegistry.convert(cls(4)), torch.randn(3, 4, *[5] * rank)
    conversion.set_quantizer_attributes_partial(norm, "*input_quantizer", attributes)
    others = [dim for dim in range(x.ndim) if dim != attributes.get("axis")]
    given = x if "enable" in attributes else tensor_quant.fake_tensor_quant(x, x.abs().amax(others, keepdim=True))
    assert torch.equal(norm(x), F.batch_norm(given, None, None, norm.weight, norm.bias, True))


def test_attributes_reach_the_quantizers_that_a_function_picks():
    model = nn.Sequential(*(QuantModuleRegistry.convert(nn.Linear(4, 4)) for _ in range(2)))
    conversion.set_quantizer_attributes_partial(model, lambda name: name.startswith("1.w"), {"num_bits": 4})
    assert [layer.weight_quantizer.num_bits for layer in model] == [8, 4] and model[1].weight_quantizer.axis == 0
    with pytest.raises(ConfigError, match="num_bits"):
        conversion.set_quantizer_attributes_partial(model, "*", {"num_bit": 4})


@pytest.mark.parametrize(
    ("bits", "unsigned", "narrow"), [(8, False, True), (8, False, False), (4, True, False), (3, False, True)]
)
def test_we_differ_from_modelopt_only_at_ties_and_by_one_step(bits, unsigned, narrow):
    theirs = pytest.importorskip("modelopt.torch.quantization.tensor_quant").fake_tensor_quant
    qmax, amax = 2 ** (bits - 1 + unsigned) - 1, torch.rand(64, 1) * 3 + 0.1
    x = torch.cat([torch.randn(64, 4000), (torch.arange(qmax) + 0.5) * amax / qmax], 1)
    arguments = x.abs() if unsigned else x, amax, None, bits, unsigned, narrow
    steps = ((tensor_quant.fake_tensor_quant(*arguments) - theirs(*arguments)) * qmax / amax).abs()
    differs = steps > 1e-3
    assert torch.allclose(steps[differs], torch.tensor(1.0), atol=1e-3)
    assert (((x.double() * qmax / amax).abs() % 1 - 0.5).abs()[differs] < 1e-4).all()


def test_a_state_dict_from_modelopt_gives_its_outputs():
    theirs = pytest.importorskip("modelopt.torch.quantization")

    def make():
        return nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU(), nn.Flatten(), nn.Linear(32, 4))

    x, ours = torch.randn(8, 3, 4, 4), make()
    source = theirs.quantize(make(), theirs.INT8_DEFAULT_CFG, lambda model: model(x))
    for index in (0, 3):
        QuantModuleRegistry.convert(ours[index])
    ours.load_state_dict(source.state_dict())
    assert torch.allclose(ours(x), source(x), atol=1e-5)
