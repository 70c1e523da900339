"""Send requests all at once, and print their answers and each model's runs: crowd.py FEEDS.json"""

import json
import sys
from pathlib import Path

import numpy as np
import tritonclient.http as triton

client, pending = triton.InferenceServerClient("127.0.0.1:8000", concurrency=32), []
for feeds in json.loads(Path(sys.argv[1]).read_text()):
    arrays = {name: np.float32(value) for name, value in feeds.items()}
    tensors = [
        triton.InferInput(n, v.shape, "FP32").set_data_from_numpy(v) for n, v in arrays.items()
    ]
    pending.append(tensors)
results = [each.get_result() for each in [client.async_infer("ensemble", t) for t in pending]]
answers = [
    {
        port["name"]: result.as_numpy(port["name"]).tolist()
        for port in result.get_response()["outputs"]
    }
    for result in results
]
models = client.get_inference_statistics()["model_stats"]
print(json.dumps({"answers": answers, "runs": {m["name"]: m["execution_count"] for m in models}}))
