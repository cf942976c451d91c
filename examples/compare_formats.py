"""Reports the accuracy, per-layer error and speed of ResNet-18 in each MX format.

python -m examples.compare_formats formats.png
"""

import argparse
from pathlib import Path

import torch

from examples.resnet import load_photos, load_resnet18
from torch_qops import mx


def main() -> None:
    parser = argparse.ArgumentParser(description="Compares the MX formats on a pretrained ResNet-18.")
    parser.add_argument("plot", type=Path, help="the plot's output path")
    path = parser.parse_args().plot
    if not path.parent.is_dir():
        parser.error(f"expected plot to be in an existing directory, got {path}")

    torch.set_num_threads(1)
    batches = list(load_photos().contiguous(memory_format=torch.channels_last).split(1))
    comparison = mx.compare(load_resnet18().to(memory_format=torch.channels_last), batches)  # type: ignore[call-overload]
    print(comparison)
    comparison.plot(path)
    print(f"\nWrote {path}")


if __name__ == "__main__":
    main()
