"""ModelOpt's stock configs, in the ordered form of its current releases."""

from typing import Any

Config = dict[str, Any]

# Heads, routers and the vision parts of language models, which its configs all leave float.
_FLOAT_NAMES = """*lm_head* *output_layer* output.* *proj_out.* *mtp.* *router* *block_sparse_moe.gate* *mlp.gate.*
    *mlp.shared_expert_gate.* *mixer.conv1d* *self_attention.conv1d* *linear_attn.conv1d* *linear_attn.in_proj_a*
    *linear_attn.in_proj_b* *embed_vision* *vision_tower* *visual* *vision_model* *multi_modal_projector*""".split()
_FLOAT_CLASSES = "BatchNorm1d BatchNorm2d BatchNorm3d SyncBatchNorm LeakyReLU Embedding LayerNorm".split()


def _stock(weight: Config, inputs: Config | None = None, algorithm: Any = "max") -> Config:
    entries: list[Config] = [{"quantizer_name": "*", "enable": False}]
    for role, attributes in (("weight", weight), ("input", inputs)):
        if attributes is not None:
            entries.append({"quantizer_name": f"*{role}_quantizer", "cfg": attributes})
    entries += [{"quantizer_name": name, "enable": False} for name in _FLOAT_NAMES]
    entries += [{"quantizer_name": "*", "parent_class": f"nn.{name}", "enable": False} for name in _FLOAT_CLASSES]
    return {"quant_cfg": entries, "algorithm": algorithm}


def _along(num_bits: Any, axis: int | None = None) -> Config:
    return {"num_bits": num_bits, "axis": axis}


def _blocks(num_bits: Any, size: int, scale_bits: tuple[int, int] | None = None) -> Config:
    kind: dict[Any, Any] = {"type": "static"} if scale_bits is None else {"type": "dynamic", "scale_bits": scale_bits}
    return {"num_bits": num_bits, "block_sizes": {-1: size} | kind}


def _nvfp4() -> Config:
    return _blocks((2, 1), 16, (4, 3))


INT8_DEFAULT_CFG = _stock(_along(8, 0), _along(8))
INT8_SMOOTHQUANT_CFG = _stock(_along(8, 0), _along(8), "smoothquant")
INT8_WEIGHT_ONLY_CFG = _stock(_along(8, 0))
FP8_DEFAULT_CFG = _stock(_along((4, 3)), _along((4, 3)))
FP8_PER_CHANNEL_PER_TOKEN_CFG = _stock(
    _along((4, 3), 0), _along((4, 3)) | {"type": "dynamic", "block_sizes": {-1: None}}
)
INT4_BLOCKWISE_WEIGHT_ONLY_CFG = _stock(_blocks(4, 128))
INT4_AWQ_CFG = _stock(_blocks(4, 128), algorithm={"method": "awq_lite", "alpha_step": 0.1})
NVFP4_DEFAULT_CFG = _stock(_nvfp4(), _nvfp4())
NVFP4_AWQ_LITE_CFG = _stock(_nvfp4(), _nvfp4(), "awq_lite")
W4A16_NVFP4_CFG = _stock(_nvfp4())
MXFP8_DEFAULT_CFG = _stock(_blocks((4, 3), 32, (8, 0)), _blocks((4, 3), 32, (8, 0)), None)
MXFP4_DEFAULT_CFG = _stock(_blocks((2, 1), 32, (8, 0)), _blocks((2, 1), 32, (8, 0)), None)
