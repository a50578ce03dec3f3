"""Each library's own way from a picture to the tensor that its model takes, at the makers' size or at another."""

from collections.abc import Callable
from functools import partial
from typing import Any

from PIL import Image
from torch import Tensor

from qat_harness.errors import ConfigError
from qat_harness.models.libraries import fetching, library, timm_config, torchvision_weights

Transform = Callable[[Image.Image], Tensor]


def _torchvision(name: str, size: int | None) -> Transform:
    preset = torchvision_weights(name).transforms
    own = preset()
    if size is None:
        return own
    margin = own.resize_size[0] / own.crop_size[0]
    return preset(crop_size=size, resize_size=round(size * margin))


def _in_mode(mode: str, transform: Transform, image: Image.Image) -> Tensor:
    return transform(image.convert(mode))


def _timm_transform(config: dict[str, Any], size: int | None) -> Transform:
    data, channels = library("timm").data, config["input_size"][0]
    resolved = data.resolve_data_config({"img_size": size, "in_chans": channels}, config)
    return partial(_in_mode, "L" if channels == 1 else "RGB", data.create_transform(**resolved))


def _timm(name: str, size: int | None) -> Transform:
    return _timm_transform(timm_config(name).to_dict(), size)


def _pixel_values(processor: Any, image: Image.Image) -> Tensor:
    return processor(image, return_tensors="pt")["pixel_values"][0]


def _huggingface(name: str, size: int | None) -> Transform:
    load = partial(library("transformers").AutoImageProcessor.from_pretrained, name, trust_remote_code=False)
    with fetching(name):
        processor = load()
    settings = processor.to_dict()
    if "data_config" in settings:  # a timm model in Hugging Face's wrapper
        return _timm_transform(settings["data_config"], size)
    wide, tall = (_pixel_values(processor, Image.new("RGB", shape)) for shape in ((48, 32), (32, 48)))
    if wide.shape != tall.shape:
        raise ConfigError(f"The image processor of {name} gives each image a size of its own, so they form no batches.")
    if size is not None:
        factor = size / max(wide.shape[1:])
        scaled = {
            key: {edge: round(pixels * factor) for edge, pixels in settings[key].items()}
            for key in ("size", "crop_size")
            if settings.get(key)
        }
        processor = load(**scaled)
    return partial(_pixel_values, processor)


def makers_transform(source: str, name: str, size: int | None = None) -> Transform:
    """From an RGB image to `(channels, height, width)`. With `size`, the resize and the crop are scaled alike."""
    return {"torchvision": _torchvision, "timm": _timm, "huggingface": _huggingface}[source](name, size)
