"""Every use of a private API of torch outside `nuqcodec.torch`. The caller passes the module, which is optional."""

from typing import Any


def get_torch_stream(torch: Any, device_index: int) -> int:
    """Return the handle of torch's current stream on a CUDA device.

    It equals `torch.cuda.current_stream(device_index).cuda_stream`, which allocates an object on every call.

    Args:
        torch: The `torch` module, with CUDA initialized.
        device_index: The index of the CUDA device.
    """
    stream: int = torch._C._cuda_getCurrentRawStream(device_index)  # Triton's launcher calls this too
    return stream
