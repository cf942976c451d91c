"""A pretrained ResNet-18 and a few real photos, for the examples, benchmarks and tests."""

import torch
import torch.nn.functional as F
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file
from skimage import data
from torch import Tensor, nn
from torch.fx.experimental.optimization import fuse

IMAGE_SIZE = 224
IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)


class BasicBlock(nn.Module):
    def __init__(self, in_channels: int, channels: int, stride: int) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(in_channels, channels, 3, stride, padding=1, bias=False)
        self.bn1 = nn.BatchNorm2d(channels)
        self.conv2 = nn.Conv2d(channels, channels, 3, padding=1, bias=False)
        self.bn2 = nn.BatchNorm2d(channels)
        self.downsample: nn.Module = nn.Identity()
        if stride != 1:
            projection = nn.Conv2d(in_channels, channels, 1, stride, bias=False)
            self.downsample = nn.Sequential(projection, nn.BatchNorm2d(channels))

    def forward(self, x: Tensor) -> Tensor:
        hidden = F.relu(self.bn1(self.conv1(x)))
        return F.relu(self.bn2(self.conv2(hidden)) + self.downsample(x))


def _make_stage(in_channels: int, channels: int, stride: int) -> nn.Sequential:
    return nn.Sequential(BasicBlock(in_channels, channels, stride), BasicBlock(channels, channels, 1))


class ResNet18(nn.Module):
    """Attribute names are those of the timm and torchvision checkpoints."""

    def __init__(self) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(3, 64, 7, stride=2, padding=3, bias=False)
        self.bn1 = nn.BatchNorm2d(64)
        self.layer1 = _make_stage(64, 64, stride=1)
        self.layer2 = _make_stage(64, 128, stride=2)
        self.layer3 = _make_stage(128, 256, stride=2)
        self.layer4 = _make_stage(256, 512, stride=2)
        self.fc = nn.Linear(512, 1000)

    def forward(self, x: Tensor) -> Tensor:
        x = F.max_pool2d(F.relu(self.bn1(self.conv1(x))), 3, stride=2, padding=1)
        x = self.layer4(self.layer3(self.layer2(self.layer1(x))))
        return self.fc(F.adaptive_avg_pool2d(x, 1).flatten(1))


def load_resnet18() -> ResNet18:
    """ResNet-18 trained on ImageNet, in eval mode. The first call downloads 47 MB."""
    model = ResNet18()
    model.load_state_dict(load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")))
    return model.eval()


def fold_batch_norm(model: nn.Module) -> nn.Module:
    """The fastest eager float32 form of `model`: a copy with BatchNorm folded and channels_last weights."""
    return fuse(model).to(memory_format=torch.channels_last)  # type: ignore[call-overload]


def _crop_and_resize(image: Tensor) -> Tensor:
    height, width = image.shape[-2:]
    side = min(height, width)
    square = image.narrow(-2, (height - side) // 2, side).narrow(-1, (width - side) // 2, side)
    return F.interpolate(square[None], IMAGE_SIZE, mode="bicubic", antialias=True)[0]


def load_photos() -> Tensor:
    """A normalized [5, 3, 224, 224] batch: a cat, coffee, an astronaut, a rocket, a motorcycle."""
    pixels = [data.chelsea(), data.coffee(), data.astronaut(), data.rocket(), data.stereo_motorcycle()[0]]
    batch = torch.stack([_crop_and_resize(torch.tensor(image).permute(2, 0, 1) / 255) for image in pixels])
    mean, std = torch.tensor([IMAGENET_MEAN, IMAGENET_STD])[:, :, None, None]
    return ((batch - mean) / std).contiguous()
