"""Classify photographs with a ResNet-18 that is built from layers and given PyTorch's weights.

python examples/resnet18.py [PHOTOGRAPH ...] [--labels FILE] [--device SPEC]

With no photograph it takes scikit-learn's two. The first run downloads the weights, 47 MB, from
huggingface.co. They come without the names of ImageNet's classes, so it prints their numbers,
unless `--labels` gives a text file with a name on each of its 1,000 lines.
"""

import argparse
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download
from PIL import ExifTags, Image, ImageOps
from sklearn.datasets import load_sample_images

import sdgraph as sd

REPOSITORY = "timm/resnet18.a1_in1k"
CLASSES, SIDE = 1000, 224
MEAN, STD = np.array([0.485, 0.456, 0.406]), np.array([0.229, 0.224, 0.225])


def conv_norm(x, filters, kernel, stride, conv_name, norm_name):
    x = sd.layers.conv2d(
        x, filters, kernel, stride=stride, padding=kernel // 2, bias=False, name=conv_name
    )
    return sd.layers.batch_norm(x, name=norm_name)


def residual_block(x, filters, stride):
    h = sd.nn.relu(conv_norm(x, filters, 3, stride, "conv1", "bn1"))
    h = conv_norm(h, filters, 3, 1, "conv2", "bn2")
    if stride > 1:
        x = conv_norm(x, filters, 1, stride, "downsample/0", "downsample/1")
    return sd.nn.relu(x + h)


def load_network():
    """From RGB bytes to logits. The layers have the names of the PyTorch model's modules."""
    g = sd.Graph()
    pixels = g.placeholder("pixels", ("batch", SIDE, SIDE, 3), "uint8")
    h = sd.nn.relu(conv_norm((pixels / 255 - MEAN) / STD, 64, 7, 2, "conv1", "bn1"))
    h = sd.nn.max_pool2d(h, kernel=3, stride=2, padding=1)
    for stage, (filters, stride) in enumerate([(64, 1), (128, 2), (256, 2), (512, 2)], 1):
        with g.scope(f"layer{stage}/0"):
            h = residual_block(h, filters, stride)
        with g.scope(f"layer{stage}/1"):
            h = residual_block(h, filters, 1)
    logits = sd.layers.dense(sd.nn.global_avg_pool(h), CLASSES, name="fc")
    sd.load_weights(g, hf_hub_download(REPOSITORY, "model.safetensors"), layout="torch")
    return logits


def white_level(image):
    """The value of white in a grey image of more than 8 bits. Pillow narrows colour by itself."""
    if image.mode.startswith("I;16") and image.format == "TIFF":
        return 2 ** image.tag_v2[ExifTags.Base.BitsPerSample][0] - 1
    if image.mode != "F" and image.format != "TIFF":
        return 65535
    # Floats and 32-bit integers do not declare it: take the least usual one, with some overshoot.
    brightest = np.nanmax(np.asarray(image))
    for level in (1, 255, 65535, 2**31 - 1):
        if brightest <= 2 * level:
            return level
    raise ValueError(f"cannot tell which value is white in {image.filename}; save it with 8 bits")


def read_photograph(path):
    """The square in the middle, the right way up, on white, and at the network's size."""
    with Image.open(path) as stored:
        image = ImageOps.exif_transpose(stored)
        if image.mode.startswith(("I", "F")):  # `convert` would cut these off at 255
            grey = np.nan_to_num(np.asarray(image) / white_level(stored)).clip(0, 1)
            image = Image.fromarray(np.round(255 * grey).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return np.asarray(ImageOps.fit(image.convert("RGB"), (SIDE, SIDE)))


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("photographs", nargs="*", default=load_sample_images().filenames)
    parser.add_argument("--labels", type=Path, help="the name of each class, one to a line")
    parser.add_argument("--device", help="auto, wgpu, numpy, or part of an adapter's name")
    options = parser.parse_args(arguments)
    labels = [f"class {number}" for number in range(CLASSES)]
    try:
        pixels = np.stack([read_photograph(path) for path in options.photographs])
        if options.labels:
            labels = options.labels.read_text(encoding="utf-8-sig").strip().splitlines()
    except (OSError, ValueError, Image.DecompressionBombError) as error:
        parser.error(str(error))
    if len(labels) != CLASSES:
        parser.error(f"{options.labels} must have {CLASSES} lines, got {len(labels)}")

    chances, classes = sd.top_k(sd.nn.softmax(load_network()), 3)
    classify = sd.Executor([chances, classes], device=options.device)
    print(classify.device)
    for path, *best in zip(options.photographs, *classify.run({"pixels": pixels}), strict=True):
        guesses = (f"{labels[number]} ({chance:.0%})" for chance, number in zip(*best, strict=True))
        print(f"{Path(path).name}: {', '.join(guesses)}")


if __name__ == "__main__":
    main()
