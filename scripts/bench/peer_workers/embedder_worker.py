"""One engine of scripts/bench/embeddings, in a process and perhaps an environment of its own.

Each line of JSON on standard input is a job, and is answered by a line. Every engine goes from
text to normalized vectors, in float32.
"""

import json
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from typing import Any

import numpy as np

Embed = Callable[[list[str], int], Any]  # from texts and a batch size to their vectors
Forward = Callable[[dict[str, Any]], Any]  # from padded ids to the last hidden states


def lockstep(options: dict[str, Any]) -> Embed:
    from lockstep import LLM

    llm = LLM(options["model"], device="cpu", dtype="float32", num_threads=options["threads"])
    return lambda texts, _: [
        each.outputs.embedding
        for each in llm.embed(texts, use_tqdm=False, truncate_prompt_tokens=-1, use_activation=True)
    ]


def sentence_transformers(options: dict[str, Any]) -> Embed:
    import torch
    from sentence_transformers import SentenceTransformer

    torch.set_num_threads(options["threads"])
    model = SentenceTransformer(options["model"], device="cpu").float()
    return lambda texts, size: model.encode(
        texts, batch_size=size, normalize_embeddings=True, show_progress_bar=False
    )


def onnxruntime(options: dict[str, Any]) -> Embed:
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    settings, path = onnxruntime.SessionOptions(), options["onnx"]
    settings.intra_op_num_threads = options["threads"]
    with tempfile.TemporaryDirectory() as folder:
        if options.get("fused"):  # its own optimizer joins each layer's attention into one kernel
            from onnxruntime.transformers.optimizer import optimize_model

            fused = optimize_model(path, opt_level=0)
            fused.save_model_to_file(path := f"{folder}/fused.onnx")
        session = onnxruntime.InferenceSession(path, settings, ["CPUExecutionProvider"])
    names = [each.name for each in session.get_inputs()]
    return mean_pooled(options, lambda given: session.run(None, {n: given[n] for n in names})[0])


def openvino(options: dict[str, Any]) -> Embed:
    import openvino

    settings = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": options["threads"]}
    settings |= {"PERFORMANCE_HINT": "LATENCY", "ENABLE_HYPER_THREADING": True}
    model = openvino.Core().compile_model(options["onnx"], "CPU", settings)
    request, names = model.create_infer_request(), [each.any_name for each in model.inputs]

    def forward(given: dict[str, Any]) -> Any:
        return request.infer({n: given[n] for n in names}, share_inputs=True, share_outputs=True)[0]

    return mean_pooled(options, forward)


def mean_pooled(options: dict[str, Any], forward: Forward) -> Embed:
    """Texts are sorted by their tokens before they are batched, which leaves the least padding."""
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_str(options["tokenizer"])
    tokenizer.no_padding()
    tokenizer.enable_truncation(options["max_length"])

    def embed(texts: list[str], size: int) -> Any:
        ids = [encoding.ids for encoding in tokenizer.encode_batch_fast(texts)]
        order, vectors = sorted(range(len(ids)), key=lambda i: len(ids[i])), {}
        for first in range(0, len(order), size):
            own = order[first : first + size]
            padded = np.zeros((3, len(own), len(ids[own[-1]])), np.int64)
            for row, i in enumerate(own):
                padded[0, row, : len(ids[i])], padded[1, row, : len(ids[i])] = ids[i], 1
            names = ("input_ids", "attention_mask", "token_type_ids")
            states = forward(dict(zip(names, padded, strict=True)))
            sums = (padded[1, :, None].astype(np.float32) @ states)[:, 0]
            vectors.update(zip(own, sums / np.linalg.norm(sums, axis=1)[:, None], strict=True))
        return [vectors[i] for i in range(len(ids))]

    return embed


def seconds(embed: Embed, texts: list[str], size: int) -> float:
    started_s = time.perf_counter()
    embed(texts, size)
    return time.perf_counter() - started_s


def main() -> None:
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # peers log to standard output
    print("started", file=answers)
    options = json.loads(sys.stdin.readline())
    engines = (lockstep, sentence_transformers, onnxruntime, openvino)
    embed = {each.__name__: each for each in engines}[options["engine"]](options)
    print(json.dumps(np.asarray(embed(options["texts"], 4)).tolist()), file=answers)
    for line in sys.stdin:
        job = json.loads(line)
        if size := job["batch_size"]:
            print(seconds(embed, job["texts"], size), file=answers)
        else:
            print(statistics.median(seconds(embed, [t], 1) for t in job["texts"]), file=answers)


if __name__ == "__main__":
    main()
