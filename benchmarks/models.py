"""ViT and one projection, accelerated: python -m benchmarks.models

One row alone, say: --models ViT-base --precisions int8 --only headwise openvino
"""

from functools import partial

import torch
from matplotlib import cbook
from PIL import Image
from transformers import AutoModelForImageClassification

from benchmarks.race import Race, flags, forward_flops
from benchmarks.runtimes import Conversions, arrays
from headwise.acceleration.rounding import quantize
from headwise.backends.cpu.packed import Matrix, Projection

PEERS = ("OpenVINO", "oneDNN")  # ONNX Runtime does not fuse the attention of ViT, and would be a weak peer
MODELS = ("ViT-base", "projection")
_PROJECTIONS = ((1, 768, 3072), (24, 768, 3072), (1024, 768, 3072))  # rows, inputs, outputs


class ImageClassifier(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, pixel_values):
        return self.model(pixel_values=pixel_values).logits


def vit(race):
    stock = ImageClassifier(AutoModelForImageClassification.from_pretrained("google/vit-base-patch16-224")).eval()
    batch, *calibration = ({"pixel_values": image} for image in _photographs(9))
    conversions = Conversions(stock, calibration, race.options.cache / "ViT-base")
    makers = {
        "stock": lambda _: partial(stock, **batch),
        "OpenVINO": lambda precision: partial(conversions.openvino(precision), arrays(batch)),
        "headwise": lambda precision: partial(race.accelerated(stock, precision, calibration), **batch),
    }
    race.time("ViT-base", "one image", makers, forward_flops(stock.model, [197]))


def _photographs(count):
    """Ever closer crops of the photograph that comes with matplotlib, scaled as ViT expects."""
    with cbook.get_sample_data("grace_hopper.jpg") as file:
        photograph = Image.open(file).convert("RGB")
    for margin in range(0, 20 * count, 20):
        crop = photograph.resize((224, 224), box=(margin, margin, 512 - margin, 512 - margin))
        pixels = torch.frombuffer(bytearray(crop.tobytes()), dtype=torch.uint8).view(1, 224, 224, 3)
        yield pixels.permute(0, 3, 1, 2).contiguous() / 127.5 - 1


def projection(race, rows, inputs, outputs):
    linear, x = torch.nn.Linear(inputs, outputs), torch.randn(rows, inputs)
    weight, bias = linear.weight.detach(), linear.bias.detach()
    weights = {"float32": weight, "int8": quantize(weight, None)}
    makers = {
        "stock": lambda _: partial(linear, x),
        "oneDNN": lambda precision: {"float32": _onednn, "int8": _onednn_int8}[precision](x, weight, bias),
        "headwise": lambda precision: partial(Projection(Matrix(weights[precision]).part(bias)), x),
    }
    race.time("One projection", f"{rows} x {inputs} by {inputs} x {outputs}", makers, 2 * rows * inputs * outputs)


def _onednn(x, weight, bias):
    packed = torch.ops.mkldnn._reorder_linear_weight(weight, len(x))
    return partial(torch.ops.mkldnn._linear_pointwise, x, packed, bias, "none", [], "")


def _onednn_int8(x, weight, bias):
    """Its input is rounded beforehand, where ours is rounded within the call. 7-bit inputs cannot overflow."""
    step, scale = float(x.abs().max()) / 63, weight.abs().amax(1) / 127
    rounded = (x / step + 64).round().to(torch.uint8)
    packed = torch.ops.onednn.qlinear_prepack((weight / scale[:, None]).round().to(torch.int8), list(x.shape))
    weights = (packed, scale, torch.zeros(len(weight), dtype=torch.int64), bias)
    return partial(
        torch.ops.onednn.qlinear_pointwise, rounded, step, 64, *weights, 1.0, 0, torch.float32, "none", [], ""
    )


@torch.no_grad()
def main():
    options = flags(__doc__, MODELS, (), PEERS).parse_args()
    race = Race(options, PEERS)
    torch.manual_seed(0)
    if "ViT-base" in options.models:
        vit(race)
    for shape in _PROJECTIONS if "projection" in options.models else ():
        projection(race, *shape)


if __name__ == "__main__":
    main()
