"""An int8 back end of `sentence-transformers`, as a peer in a process of its own.

These need an older `transformers` than prenorm does, and so an environment of their own.

python -m benchmarks.backends onnx|openvino model folder threads
"""

import json
import os
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import torch


@contextmanager
def started(
    python: Path, backend: str, model: str, texts: list[str], folder: Path
) -> Iterator[tuple[Callable[[int], object], np.ndarray]]:
    """Yields a step that has the peer encode these texts, and its vectors for them."""
    folder.mkdir()
    (folder / "train.json").write_text("\n".join(json.dumps({"text": text}) for text in texts))
    command = [python, "-m", __name__, backend, model, folder, str(torch.get_num_threads())]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
    with open(folder / "log", "w") as log, subprocess.Popen(command, stderr=log, **pipes) as peer:

        def wait() -> None:
            if not peer.stdout.readline():
                raise RuntimeError(f"{backend} failed:\n{(folder / 'log').read_text()[-3000:]}")

        def step(number: int) -> None:
            print(file=peer.stdin)
            wait()

        wait()
        yield step, np.load(folder / "vectors.npy")


def quantized(backend: str, name: str, folder: Path, threads: int):
    """By the library's own recipe: dynamic for ONNX, and calibrated on the texts for OpenVINO."""
    import sentence_transformers as library

    model, out = library.SentenceTransformer(name, backend=backend), str(folder / "model")
    model.save(out)
    if backend == "onnx":
        import onnxruntime

        library.export_dynamic_quantized_onnx_model(model, "avx512_vnni", out, file_suffix="int8")
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        settings = {"file_name": "onnx/model_int8.onnx", "session_options": options}
    else:
        from optimum.intel import OVQuantizationConfig

        data = {"dataset_config_name": "default", "dataset_split": "train", "column_name": "text"}
        (folder / "data").mkdir()
        (folder / "data" / "train.json").write_bytes((folder / "train.json").read_bytes())
        library.export_static_quantized_openvino_model(
            model,
            OVQuantizationConfig(num_samples=32),
            out,
            str(folder / "data"),
            file_suffix="int8",
            **data,
        )
        settings = {
            "file_name": "openvino/openvino_model_int8.xml",
            "ov_config": {"INFERENCE_NUM_THREADS": str(threads)},
        }
    return library.SentenceTransformer(out, backend=backend, model_kwargs=settings)


def main() -> None:
    backend, name, folder, threads = *sys.argv[1:3], Path(sys.argv[3]), int(sys.argv[4])
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # whatever the libraries print is no answer
    sys.modules["openvino_telemetry"] = None  # so that OpenVINO reports to no one
    torch.set_num_threads(threads)
    texts = [json.loads(line)["text"] for line in (folder / "train.json").read_text().splitlines()]
    model = quantized(backend, name, folder, threads)
    np.save(folder / "vectors.npy", model.encode(texts))
    print(file=answers)
    for _ in sys.stdin:
        model.encode(texts)
        print(file=answers)


if __name__ == "__main__":
    main()
