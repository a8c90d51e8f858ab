"""vLLM, as `jobs.serve` times it."""

from typing import Any

from jobs import Generate, serve


def start(options: dict[str, Any]) -> Generate:
    from vllm import LLM, SamplingParams  # here, since it logs as it is imported

    llm = LLM(**options)

    def generate(prompts: list[list[int]], count: int) -> int:
        params = SamplingParams(temperature=0, max_tokens=count, ignore_eos=True)
        outputs = llm.generate([{"prompt_token_ids": p} for p in prompts], params, use_tqdm=False)
        return sum(len(output.outputs[0].token_ids) for output in outputs)

    return generate


if __name__ == "__main__":
    serve(start)
