"""Export one model: `python export.py NAME FOLDER`, with the packages of exporters.txt.

It imports nothing of devmem, since the exporters need an environment of their own.
"""

import shutil
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import modules
import torch
import torchvision
from skimage import data

_MODEL = "model.onnx"
_BATCH = {0: "batch"}
_SIZE = {2: "height", 3: "width"}


def _traced(
    build: Callable[[], torch.nn.Module],
    side: int,
    free: dict[int, str],
    outputs: list[str],
    target: Path,
) -> None:
    torch.manual_seed(0)
    network = build()
    _calibrate(network, side)
    torch.onnx.export(
        network.eval(),
        (_pictures(1, side),),
        target / _MODEL,
        input_names=["image"],
        output_names=outputs,
        dynamic_axes={"image": free},
        opset_version=17,
        dynamo=False,
    )


def _pictures(count: int, side: int) -> torch.Tensor:
    photos = (data.astronaut, data.chelsea, data.coffee)[:count]
    planes = (torch.tensor(photo()).permute(2, 0, 1)[None] / 255 for photo in photos)
    return torch.cat([torch.nn.functional.interpolate(x, side, mode="bicubic") for x in planes])


def _calibrate(network: torch.nn.Module, side: int) -> None:
    """Give batch norm the statistics of some photos, so that activations keep a real scale."""
    norms = [each for each in network.eval().modules() if isinstance(each, torch.nn.BatchNorm2d)]
    for norm in norms:
        norm.train().momentum = 1.0
    if norms:
        with torch.no_grad():
            network(_pictures(3, side))


def _ssdlite() -> torch.nn.Module:
    # The default threshold would pass every box of seeded weights.
    build = torchvision.models.detection.ssdlite320_mobilenet_v3_large
    return build(weights_backbone=None, score_thresh=0.04)


def _vit(target: Path, *, dynamo: bool) -> None:
    from transformers import ViTForImageClassification

    network = ViTForImageClassification.from_pretrained("google/vit-base-patch16-224").eval()
    free = {"dynamic_shapes": [_BATCH]} if dynamo else {"dynamic_axes": {"image": _BATCH}}
    names = {"input_names": ["image"], "output_names": ["logits"]}
    example = (_pictures(2 if dynamo else 1, 224),)  # torch.export takes a size of 1 as fixed.
    torch.onnx.export(network, example, target / _MODEL, dynamo=dynamo, **names, **free)


def _with_optimum(repository: str, task: str, target: Path) -> None:
    from optimum.exporters.onnx import main_export

    main_export(repository, target, task, do_validation=False)
    for part in ("decoder_model.onnx", "decoder_with_past_model.onnx"):  # also in the merged one
        (target / part).unlink(missing_ok=True)


def _in_four_bits(source: Path, target: Path) -> None:
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    quantizer = MatMulNBitsQuantizer(
        str(source / _MODEL),
        block_size=32,
        is_symmetric=True,
        accuracy_level=4,
        op_types_to_quantize=("MatMul", "Gather"),
        quant_axes=(("MatMul", 0), ("Gather", 1)),
    )
    quantizer.process()
    quantizer.model.save_model_to_file(str(target / _MODEL))
    shutil.copy(source / "tokenizer.json", target)


def export(name: str, folder: Path) -> None:
    found = ["boxes", "scores", "labels"]
    exporters: dict[str, Callable[[Path], None]] = {
        "yolo": partial(_traced, modules.Detector, 544, _SIZE, found),
        "unet": partial(_traced, modules.UNet, 384, _BATCH | _SIZE, ["mask"]),
        "upscaler": partial(_traced, modules.Upscaler, 32, _BATCH | _SIZE, ["larger"]),
        "mobilenetv2": partial(
            _traced, torchvision.models.mobilenet_v2, 224, _BATCH | _SIZE, ["logits"]
        ),
        "ssdlite": partial(_traced, _ssdlite, 320, _SIZE, found),
        "swin_t": partial(_traced, torchvision.models.swin_t, 224, _BATCH, ["logits"]),
        "vit": partial(_vit, dynamo=False),
        "vit_dynamo": partial(_vit, dynamo=True),
        "detr": partial(_with_optimum, "facebook/detr-resnet-50", "object-detection"),
        "whisper": partial(
            _with_optimum, "openai/whisper-tiny", "automatic-speech-recognition-with-past"
        ),
        "smollm2": partial(
            _with_optimum, "HuggingFaceTB/SmolLM2-135M-Instruct", "text-generation-with-past"
        ),
        "smollm2_q4": partial(_in_four_bits, folder / "smollm2"),
    }
    if name == "smollm2_q4" and not (folder / "smollm2").exists():
        export("smollm2", folder)
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        draft = Path(scratch, name)
        draft.mkdir()
        exporters[name](draft)
        draft.rename(folder / name)


if __name__ == "__main__":
    export(sys.argv[1], Path(sys.argv[2]))
