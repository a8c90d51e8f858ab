"""OpenVINO GenAI's continuous batching, as `jobs.serve` times it."""

from typing import Any

import numpy as np
import openvino
import openvino_genai
from jobs import Generate, serve


def start(options: dict[str, Any]) -> Generate:
    scheduler = openvino_genai.SchedulerConfig()
    scheduler.cache_size, scheduler.enable_prefix_caching = 2, True
    scheduler.max_num_batched_tokens = options.pop("max_num_batched_tokens", 512)
    folder = options.pop("model")
    pipeline = openvino_genai.ContinuousBatchingPipeline(folder, scheduler, "CPU", options)

    def generate(prompts: list[list[int]], count: int) -> int:
        config = openvino_genai.GenerationConfig(max_new_tokens=count, ignore_eos=True)
        tensors = [openvino.Tensor(np.array([prompt], dtype=np.int64)) for prompt in prompts]
        results = pipeline.generate(tensors, [config] * len(tensors))
        return sum(len(result.m_generation_ids[0]) for result in results)

    return generate


if __name__ == "__main__":
    serve(start)
