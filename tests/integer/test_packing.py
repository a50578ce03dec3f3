import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from qat_harness.integer import gemm, legacy_kernels, packing


def int8(*shape, limit=128):
    return torch.randint(-limit, limit, shape, dtype=torch.int8)


def test_narrow_codes_share_bytes():
    assert packing.pack_bits(torch.tensor([1, -2, 7]), 4).tolist() == [0xE1, 0x07]
    assert packing.pack_bits(torch.tensor([1, -2, -1, 0]), 2).tolist() == [0b00111001]


def test_block_csr_of_the_worked_example():
    codes = torch.zeros(3, 16, dtype=torch.int8)
    codes[0, 8:12], codes[1, :8] = 5, -3
    stored = packing.pack_blocks(codes, torch.zeros_like(codes), (1, 4), 8)
    assert stored["row_pointers"].tolist() == [0, 1, 3, 3] and stored["column_indices"].tolist() == [2, 0, 1]
    assert stored["values"].dtype == torch.int8 and stored["values"].tolist() == [5] * 4 + [-3] * 8


@given(
    st.sampled_from([2, 4, 8]),
    st.integers(1, 19),
    st.sampled_from([1, 7, 16, 4099, 40_001]),
    st.sampled_from([(1, 4), (8, 1)]),
)
def test_packing_round_trips(width, rows, columns, block):
    codes, zeros = int8(rows, columns, limit=2 ** (width - 1)), int8(rows, 1, limit=2).expand(rows, columns)
    assert torch.equal(packing.unpack_bits(packing.pack_bits(codes, width), width, codes.numel()), codes.flatten())
    codes = torch.where(torch.rand(rows, columns) < 0.1, codes, zeros)
    assert torch.equal(
        packing.unpack_blocks(packing.pack_blocks(codes, zeros, block, width), zeros, block, width), codes
    )


@pytest.mark.parametrize("width", [2, 4, 8])
def test_two_of_four_stores_two_values_and_their_positions(width):
    kept = (torch.rand(5, 3, 4).argsort() < 2).view(5, 12)
    codes = int8(5, 12, limit=2 ** (width - 1)) * kept
    stored = packing.pack_two_of_four(codes, kept, width)
    assert (len(stored["values"]), len(stored["positions"])) == (-(-30 * width // 8), 8)
    assert torch.equal(packing.unpack_two_of_four(stored, torch.zeros_like(codes), width), codes)


KERNELS = {
    "chosen": gemm.dense_kernel,
    "_int_mm": lambda weight: gemm.Kernel("", lambda x: gemm.int_mm(x, weight)),
    "float": lambda weight: gemm.Kernel("", lambda x: gemm._in_float(weight, x)),
    "sparse": gemm.sparse_kernel,
    "qnnpack": lambda weight: legacy_kernels.qnnpack_dynamic(weight, (1, 4)),
}


@pytest.mark.parametrize("name", KERNELS)
@pytest.mark.parametrize(("batch", "outputs", "depth"), [(1, 1, 1), (7, 13, 50), (37, 101, 4099)])
def test_every_kernel_equals_int64_even_at_the_ends_of_the_range(name, batch, outputs, depth):
    x, weight = int8(batch, depth), int8(outputs, depth)
    weight[:, 8:24], weight[outputs // 2], x[0], weight[0, :64] = 0, 0, -128, -128
    if (kernel := KERNELS[name](weight)) is None:
        pytest.skip("this machine lacks the kernel")
    assert torch.equal(kernel.run(x).long(), x.long() @ weight.long().T)
