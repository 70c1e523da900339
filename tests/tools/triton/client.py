"""Send one request to the ensemble, and save all its outputs: client.py INPUTS.npz OUTPUTS.npz"""

import sys

import numpy as np
import tritonclient.http as triton
from tritonclient.utils import np_to_triton_dtype

tensors = []
for name, saved in np.load(sys.argv[1]).items():
    value = np.atleast_1d(saved.astype(object) if saved.dtype.kind == "U" else saved)
    tensor = triton.InferInput(name, value.shape, np_to_triton_dtype(value.dtype))
    tensors.append(tensor.set_data_from_numpy(value))
result = triton.InferenceServerClient("127.0.0.1:8000").infer("ensemble", tensors)
outputs = {port["name"]: result.as_numpy(port["name"]) for port in result.get_response()["outputs"]}
texts = {n: np.char.decode(v.astype(bytes)) for n, v in outputs.items() if v.dtype == object}
np.savez(sys.argv[2], **outputs | texts)
