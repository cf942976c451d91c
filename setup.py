"""Builds the C++ extension against the torch that is already installed. Metadata is in pyproject.toml."""

import shutil
import site
import sys
from pathlib import Path

from setuptools import setup

# An isolated build hides the installed packages, and must not fetch a torch of its own.
sys.path += [*site.getsitepackages(), site.getusersitepackages()]
try:
    import torch
    from torch.utils.cpp_extension import BuildExtension, CppExtension, get_cxx_compiler
except ModuleNotFoundError:
    sys.exit(
        "torch_qops is built against your own torch, and found none. Install it first: pip install torch. "
        "If you have, turn off isolation: --no-build-isolation for uv, --no-isolation for python -m build."
    )

TORCH_RELEASE = ".".join(torch.__version__.split(".")[:2])
if torch.__version__ < "2.16":
    sys.exit(f"torch_qops needs torch 2.16 or newer, found {torch.__version__}: pip install --upgrade torch")


class Build(BuildExtension):
    def run(self) -> None:
        compiler = get_cxx_compiler().split()[0]
        if not shutil.which(compiler):
            sys.exit(
                f"torch_qops needs a C++20 compiler, and {compiler} was not found. "
                "Install one (on Debian: apt install g++), or name it in CXX."
            )
        super().run()
        # Read before the extension is loaded, which under another torch fails with an undefined symbol.
        package = Path(self.get_ext_fullpath("torch_qops._C")).parent
        (package / "built_against.txt").write_text(torch.__version__)


extension = CppExtension(
    "torch_qops._C",
    sources=sorted(map(str, Path("csrc").rglob("*.cpp"))),
    depends=sorted(map(str, Path("csrc").rglob("*.h"))),
    include_dirs=[str(Path("csrc").resolve())],
    define_macros=[("AT_PER_OPERATOR_HEADERS", None)],
    extra_compile_args=[*Path("csrc/compile_flags.txt").read_text().split(), "-fopenmp", "-g0"],
    extra_link_args=["-fopenmp"],
)

setup(
    ext_modules=[extension],
    cmdclass={"build_ext": Build},
    install_requires=[f"torch=={TORCH_RELEASE}.*", "safetensors>=0.8", "tabulate", "tqdm"],
)
