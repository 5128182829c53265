"""What torch calls the devices of each of Tutti's vendors. Every `import torch` runs this file."""

import importlib.util
import sys
from typing import NamedTuple


class Vendor(NamedTuple):
    device_type: str  # also names the module of its streams, as in torch.cuda
    package: str  # that gives torch this device type
    stream_handle: str  # the attribute of a stream that has the runtime's own handle


# By the names of TUTTI_VENDORS. A ROCm build of torch keeps all of CUDA's names.
VENDORS = {
    "cuda": Vendor("cuda", "torch", "cuda_stream"),
    "hip": Vendor("cuda", "torch", "cuda_stream"),
    "musa": Vendor("musa", "torch_musa", "musa_stream"),
    "ascend": Vendor("npu", "torch_npu", "npu_stream"),
}


def device_types() -> list[str]:
    """Torch may import a maker's package after this one, so it is enough that the package is installed."""
    found = (each for each in VENDORS.values() if each.package in sys.modules or importlib.util.find_spec(each.package))
    return ["cpu", *dict.fromkeys(vendor.device_type for vendor in found)]
