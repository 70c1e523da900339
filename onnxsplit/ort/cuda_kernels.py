"""The CUDA kernels that a session must be set up for. A manifest lists them for each part.

XQA and memory-efficient attention ask for their shared memory once in a process, and CUDA grants
that for one GPU only. So the first GPU to load such a kernel keeps it, and sessions on any other
GPU get onnxruntime's next choice.
"""

import os
import threading
from collections.abc import Collection, Iterator
from contextlib import contextmanager

XQA = "xqa"
EFFICIENT_ATTENTION = "efficient_attention"
"""Memory-efficient attention, on heads so wide that it needs over 48 KiB of shared memory."""
PREPACKED_MATMUL = "prepacked_matmul"
"""MatMulNBits on weights in CUDA's own layout, which any other device would misread."""

_SWITCHES = {
    XQA: ("ORT_ENABLE_XQA", "0"),
    EFFICIENT_ATTENTION: ("ORT_DISABLE_MEMORY_EFFICIENT_ATTENTION", "1"),
}
"""The environment variable that turns each kernel off. onnxruntime reads it as a session opens.

The provider option `sdpa_kernel` would also change the order in which it prefers the others.
"""
ONE_GPU_KERNELS = tuple(_SWITCHES)

_first_gpu: dict[str, int] = {}
_ENVIRONMENT = threading.RLock()


@contextmanager
def kernels_for(gpu: int, kernels: Collection[str]) -> Iterator[None]:
    """Turn off those of the `kernels` that belong to another GPU, while a session opens on `gpu`.

    A variable that the caller has set is left as it is.
    """
    with _ENVIRONMENT:
        switches = dict(
            _SWITCHES[kernel]
            for kernel in ONE_GPU_KERNELS
            if kernel in kernels and _first_gpu.setdefault(kernel, gpu) != gpu
            if _SWITCHES[kernel][0] not in os.environ
        )
        try:
            os.environ.update(switches)
            yield
        finally:
            for variable in switches:
                os.environ.pop(variable, None)
