import pytest
import timm
import torch
import torchvision
import transformers
from PIL import Image

from qat_harness.data.idx import read_fashion_small
from qat_harness.errors import ConfigError
from qat_harness.pipeline.setup.datasets import build_data
from qat_harness.training import Classification
from tests.pictures import config_for, write_pictures

PROCESSORS = {
    "blue first, unnormalized": lambda: transformers.MobileViTImageProcessor(size={"shortest_edge": 288}),
    "normalized twice": lambda: transformers.EfficientNetImageProcessor(resample=0, rescale_offset=True),
    "squashed": transformers.ViTImageProcessor,
    "cropped by a share": lambda: transformers.ConvNextImageProcessor(size={"shortest_edge": 224}),
}
MODELS = [
    ("timm", "efficientnet_b0.ra_in1k"),
    ("timm", "convnext_tiny.fb_in22k_ft_in1k_384"),  # squashes
    ("timm", "resnet18.tv_in1k"),  # bilinear
    ("torchvision", "efficientnet_b0"),
    ("torchvision", "vit_h_14"),
    ("huggingface", "microsoft/resnet-50"),
    ("huggingface", "timm/resnet18.a1_in1k"),
    *(("huggingface", name) for name in PROCESSORS),
]


@pytest.fixture(params=MODELS, ids="-".join)
def makers(request, tmp_path):
    """A model's config, and its preprocessing as its library's manual has it."""
    source, name = request.param
    if name in PROCESSORS:
        PROCESSORS[name]().save_pretrained(name := str(tmp_path / "processor"))
    model = {"source": source, "name": name, "pretrained": False}
    if source == "timm":
        with torch.device("meta"):
            config = timm.data.resolve_model_data_config(timm.create_model(name))
        return model, timm.data.create_transform(**config)
    if source == "torchvision":
        return model, torchvision.models.get_model_weights(name).DEFAULT.transforms()
    processor = transformers.AutoImageProcessor.from_pretrained(name)
    return model, lambda image: processor(image, return_tensors="pt").pixel_values[0]


def data_for(*arguments, **dataset):
    return build_data(config_for(*arguments, **dataset), Classification())


def test_files_are_evaluated_on_the_makers_own_tensors(makers, tmp_path):
    model, transform = makers
    write_pictures(tmp_path / "images" / "train", 4)
    files = write_pictures(tmp_path / "images" / "test", 2, size=(1300, 1000))
    data = data_for(model, tmp_path / "images", augment=True)
    ((inputs, _),) = data.test
    assert torch.equal(inputs, torch.stack([transform(Image.open(file)) for file in files]))
    assert data.shape == inputs.shape[1:]


def test_a_set_in_memory_gets_the_makers_own_tensors(makers):
    model, transform = makers
    ((inputs, labels),) = data_for(model, "", name="fashion_small", test_size=1).test
    pixels, all_labels = read_fashion_small()[1]
    candidates = (Image.fromarray(each[0].numpy()).convert("RGB") for each in pixels[all_labels == labels[0]])
    assert any(torch.equal(inputs[0], transform(image)) for image in candidates)


def test_another_size_keeps_the_colours_and_augmentation_changes_only_training(makers, tmp_path):
    model, transform = makers
    for file in write_pictures(tmp_path / "images" / "test", 1):
        Image.new("RGB", (90, 60), (200, 90, 20)).save(file)
    write_pictures(tmp_path / "images" / "train", 2)
    data = data_for(model, tmp_path / "images", image_size=40, augment=True)
    tested, augmented, again, plain = (
        next(iter(loader))[0] for loader in (data.test, data.train, data.train, data.calibration)
    )
    assert tested.shape == augmented.shape == (1, 3, 40, 40)
    torch.testing.assert_close(tested[0], transform(Image.open(file))[:, :40, :40])
    assert not torch.equal(augmented, again) and torch.equal(plain, next(iter(data.calibration))[0])


def test_the_cache_tells_two_preprocessings_apart(tmp_path):
    write_pictures(tmp_path, 4)
    names = ("resnet18.tv_in1k", "resnet34.tv_in1k", "resnet18.a1_in1k")
    same, twin, other = (data_for({"source": "timm", "name": name}, tmp_path).fingerprint for name in names)
    assert same == twin != other


def test_a_processor_with_no_fixed_size_is_refused(tmp_path):
    transformers.BitImageProcessor(do_center_crop=False).save_pretrained(tmp_path)
    write_pictures(tmp_path, 4)
    with pytest.raises(ConfigError, match="a size of its own"):
        data_for({"source": "huggingface", "name": str(tmp_path)}, tmp_path)
