"""Networks of three common kinds that torchvision lacks."""

from itertools import pairwise

import torch
import torchvision
from torch import Tensor, nn
from torch.nn import functional


def _block(inputs: int, outputs: int, size: int = 1, stride: int = 1, act=nn.SiLU) -> nn.Module:
    conv = nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(outputs), act())


def _doubled(x: Tensor) -> Tensor:
    return functional.interpolate(x, scale_factor=2.0, mode="nearest")


class _Partial(nn.Module):
    """Half of the channels go through residual blocks, and every stage is joined at the end."""

    def __init__(self, inputs: int, outputs: int, depth: int = 1) -> None:
        super().__init__()
        half = outputs // 2
        self.first = _block(inputs, outputs)
        self.blocks = nn.ModuleList(
            nn.Sequential(_block(half, half, 3), _block(half, half, 3)) for _ in range(depth)
        )
        self.last = _block((2 + depth) * half, outputs)

    def forward(self, x: Tensor) -> Tensor:
        parts = list(self.first(x).chunk(2, 1))
        for block in self.blocks:
            parts.append(parts[-1] + block(parts[-1]))
        return self.last(torch.cat(parts, 1))


class Detector(nn.Module):
    """As YOLO's smallest models: three scales, boxes as distributions, suppression by class."""

    CLASSES, BINS, STRIDES = 80, 16, (8, 16, 32)

    def __init__(self) -> None:
        super().__init__()
        self.stem = _block(3, 16, 3, 2)
        self.stages = nn.ModuleList(
            nn.Sequential(_block(width // 2, width, 3, 2), _Partial(width, width, depth))
            for width, depth in ((32, 1), (64, 2), (128, 2), (256, 1))
        )
        self.narrow, self.widen = _block(256, 128), _block(512, 256)
        self.up = nn.ModuleList([_Partial(384, 128), _Partial(192, 64)])
        self.heads = nn.ModuleList(
            nn.Sequential(_block(width, 96, 3), nn.Conv2d(96, 4 * self.BINS + self.CLASSES, 1))
            for width in (64, 128, 256)
        )
        for head in self.heads:  # so that a few hundred boxes pass the threshold
            nn.init.normal_(head[1].weight, std=0.1)
            nn.init.constant_(head[1].bias, -4.0)

    def forward(self, image: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        features = [self.stem(image)]
        for stage in self.stages:
            features.append(stage(features[-1]))
        pooled = [self.narrow(features[4])]
        for _ in range(3):
            pooled.append(functional.max_pool2d(pooled[-1], 5, 1, 2))
        coarse = self.widen(torch.cat(pooled, 1))
        middle = self.up[0](torch.cat([_doubled(coarse), features[3]], 1))
        fine = self.up[1](torch.cat([_doubled(middle), features[2]], 1))
        levels = zip(self.heads, (fine, middle, coarse), self.STRIDES, strict=True)
        rows = torch.cat([self._decoded(head(x)[0], stride) for head, x, stride in levels])
        scores, labels = rows[:, 4:].sigmoid().max(1)
        likely = scores > 0.25
        boxes, scores, labels = rows[:, :4][likely], scores[likely], labels[likely]
        kept = torchvision.ops.batched_nms(boxes, scores, labels, 0.45)[:300]
        return boxes[kept], scores[kept], labels[kept]

    def _decoded(self, x: Tensor, stride: int) -> Tensor:
        ys, xs = torch.meshgrid(torch.arange(x.shape[1]), torch.arange(x.shape[2]), indexing="ij")
        centres = torch.stack([xs, ys], -1).reshape(-1, 2).float() + 0.5
        sides, logits = x.flatten(1).t().split([4 * self.BINS, self.CLASSES], 1)
        reach = sides.reshape(-1, 4, self.BINS).softmax(-1) @ torch.arange(self.BINS).float()
        corners = torch.cat([centres - reach[:, :2], centres + reach[:, 2:]], 1)
        return torch.cat([corners * stride, logits], 1)


class UNet(nn.Module):
    def __init__(self, widths: tuple[int, ...] = (16, 32, 64, 128, 256)) -> None:
        super().__init__()

        def twice(inputs: int, outputs: int) -> nn.Module:
            first = _block(inputs, outputs, 3, act=nn.ReLU)
            return nn.Sequential(first, _block(outputs, outputs, 3, act=nn.ReLU))

        narrowing = list(pairwise(reversed(widths)))
        self.down = nn.ModuleList(twice(*pair) for pair in pairwise((3, *widths)))
        self.grow = nn.ModuleList(nn.ConvTranspose2d(*pair, 2, 2) for pair in narrowing)
        self.up = nn.ModuleList(twice(*pair) for pair in narrowing)
        self.last = nn.Conv2d(widths[0], 2, 1)

    def forward(self, image: Tensor) -> Tensor:
        skips = [self.down[0](image)]
        for stage in self.down[1:]:
            skips.append(stage(functional.max_pool2d(skips[-1], 2)))
        x = skips.pop()
        for grow, stage in zip(self.grow, self.up, strict=True):
            x = stage(torch.cat([skips.pop(), grow(x)], 1))
        return self.last(x)


class _Dense(nn.Module):
    def __init__(self, width: int, growth: int) -> None:
        super().__init__()
        self.layers = nn.ModuleList(
            nn.Conv2d(width + k * growth, growth, 3, padding=1) for k in range(4)
        )
        self.last = nn.Conv2d(width + 4 * growth, width, 3, padding=1)

    def forward(self, x: Tensor) -> Tensor:
        joined = x
        for layer in self.layers:
            joined = torch.cat([joined, functional.leaky_relu(layer(joined), 0.2)], 1)
        return x + 0.2 * self.last(joined)


class Upscaler(nn.Module):
    """Dense blocks as in ESRGAN, then four times the size: by `Resize`, then `DepthToSpace`."""

    def __init__(self, width: int = 32) -> None:
        super().__init__()
        self.first = nn.Conv2d(3, width, 3, padding=1)
        self.body = nn.Sequential(*(_Dense(width, 16) for _ in range(6)))
        self.larger = nn.Conv2d(width, width, 3, padding=1)
        self.last = nn.Conv2d(width, 12, 3, padding=1)

    def forward(self, image: Tensor) -> Tensor:
        x = self.first(image)
        x = functional.leaky_relu(self.larger(_doubled(x + self.body(x))), 0.2)
        return functional.pixel_shuffle(self.last(x), 2)
