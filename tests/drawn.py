"""Labelled data that a test draws, and models of the libraries that are small enough to learn it."""

import csv
import json
import random

import torch
from PIL import Image, ImageDraw
from torch import nn

COLOURS = {"red": (230, 30, 30), "green": (30, 230, 30)}
WORDS = {"bad": ["awful", "dull", "poor"], "good": ["great", "fine", "lovely"]}
FILLERS = ["the", "film", "was", "a", "very", "plot"]


def _scenes(count, seed, sizes):
    """Images of one coloured box, with its class and corners. Every eighth has none."""
    draw = random.Random(seed)
    for at in range(count):
        width, height = size = sizes[at % len(sizes)]
        image, label = Image.new("RGB", size, "grey"), draw.randrange(len(COLOURS))
        left, top = draw.randrange(width // 2 - 4), draw.randrange(height // 2 - 4)
        box = left, top, left + draw.randrange(width // 3, width // 2), top + draw.randrange(height // 3, height // 2)
        if at % 8 != 7:
            ImageDraw.Draw(image).rectangle([*box[:2], box[2] - 1, box[3] - 1], list(COLOURS.values())[label])
        image = Image.blend(image, Image.frombytes("RGB", size, draw.randbytes(3 * width * height)), 0.1)
        yield f"{at:03}", image, [] if at % 8 == 7 else [(label, box)]


def write_coco(root, sizes=((64, 64),), **counts):
    (root / "annotations").mkdir(parents=True)
    for seed, (split, count) in enumerate(counts.items()):
        (root / split).mkdir()
        images, annotations = [], []
        for number, (name, image, objects) in enumerate(_scenes(count, seed, sizes)):
            image.save(root / split / f"{name}.png")
            images.append({"id": number, "file_name": f"{name}.png", "width": image.width, "height": image.height})
            for label, (left, top, right, bottom) in objects:
                box = {"bbox": [left, top, right - left, bottom - top], "area": (right - left) * (bottom - top)}
                ids = {"id": len(annotations) + 1, "image_id": number, "category_id": label + 1}
                annotations.append(box | ids | {"iscrowd": int(number == 3)})
        categories = [{"id": at + 1, "name": name} for at, name in enumerate(COLOURS)]
        document = {"info": {}, "images": images, "annotations": annotations, "categories": categories}
        (root / "annotations" / f"instances_{split}.json").write_text(json.dumps(document))
    return root


def write_masks(root, sizes=((48, 40), (40, 48)), **counts):
    """Class 0 is the background, and a box's outline is ignored, as in Pascal VOC."""
    for seed, (split, count) in enumerate(counts.items()):
        for folder in ("images", "masks"):
            (root / split / folder).mkdir(parents=True)
        for name, image, objects in _scenes(count, seed, sizes):
            mask = Image.new("L", image.size)
            for label, box in objects:
                ImageDraw.Draw(mask).rectangle(box, label + 1, outline=255)
            image.save(root / split / "images" / f"{name}.png")
            mask.save(root / split / "masks" / f"{name}.png")
    return root


def write_sentences(root, **counts):
    root.mkdir()
    for seed, (split, count) in enumerate(counts.items()):
        draw, rows = random.Random(seed), [("sentence", "label")]
        for _ in range(count):
            label = draw.choice(list(WORDS))
            rows.append((" ".join([*draw.choices(FILLERS, k=draw.randrange(9)), draw.choice(WORDS[label])]), label))
        with (root / f"{split}.csv").open("w", newline="") as file:
            csv.writer(file).writerows(rows)
    return root


def small_bert(folder, labels=("good", "bad")):
    import transformers

    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *FILLERS, *WORDS["bad"], *WORDS["good"]]
    transformers.BertTokenizer({word: at for at, word in enumerate(words)}).save_pretrained(folder)
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.BertConfig(vocab_size=len(words), id2label=dict(enumerate(labels)), **sizes)
    config.initializer_range = 0.2  # the default takes long to leave chance
    transformers.BertForSequenceClassification(config).save_pretrained(folder)
    return folder


def small_detr(labels=tuple(COLOURS)):
    import transformers

    backbone = transformers.ResNetConfig(
        embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1], layer_type="basic", out_features=["stage2"]
    )
    sizes = {f"{part}_{key}": size for part in ("encoder", "decoder") for key, size in _DETR_SIZES.items()}
    config = transformers.DetrConfig(
        backbone_config=backbone, d_model=32, num_queries=4, dropout=0.0, id2label=dict(enumerate(labels)), **sizes
    )
    return transformers.DetrForObjectDetection(config)


_DETR_SIZES = {"layers": 1, "ffn_dim": 32, "attention_heads": 2}


def small_segformer(folder):
    import transformers

    sizes = {"depths": [1, 1], "hidden_sizes": [8, 16], "num_attention_heads": [1, 1], "sr_ratios": [2, 1]}
    config = transformers.SegformerConfig(num_encoder_blocks=2, decoder_hidden_size=16, **sizes)
    transformers.SegformerForSemanticSegmentation(config).save_pretrained(folder)
    transformers.SegformerImageProcessor(size={"height": 48, "width": 48}).save_pretrained(folder)
    return folder


def small_detector(num_classes=3, kind="FCOS"):
    """One of torchvision's, on a backbone of three convolutions with a frozen BatchNorm."""
    from torchvision.models import detection
    from torchvision.ops import FrozenBatchNorm2d

    def conv(inputs):
        return nn.Conv2d(inputs, 32, 3, 2, 1)

    backbone = nn.Sequential(conv(3), FrozenBatchNorm2d(32), nn.ReLU(), conv(32), nn.ReLU(), conv(32))
    backbone[1].running_var += torch.rand(32)
    backbone.out_channels = 32
    if kind == "SSD":
        backbone.out_channels = [32]
        anchors = detection.anchor_utils.DefaultBoxGenerator([[2]], scales=[0.3, 0.5])
        return detection.ssd.SSD(backbone, anchors, (64, 64), num_classes)
    anchors = detection.anchor_utils.AnchorGenerator(((8 if kind == "FCOS" else 24,),), ((1.0,),))
    options = {"head": detection.fcos.FCOSHead(32, 1, num_classes, num_convs=1)} if kind == "FCOS" else {}
    sizes = {"min_size": 64, "max_size": 96, "score_thresh": 0.005}
    return getattr(detection, kind)(backbone, num_classes, anchor_generator=anchors, **sizes, **options)
