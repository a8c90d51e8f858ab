"""The progress bar of `LLM.generate`."""

import time
from collections.abc import Callable
from typing import Any

from lockstep.protos.text.outputs import RequestOutput


class ProgressBar:
    """Counts finished prompts and shows their token rates. `style` is a flag or a tqdm class."""

    def __init__(self, total: int, style: bool | Callable[..., Any]) -> None:
        self._bar: Any = None
        self._started_s = time.monotonic()
        self._prompt_tokens = self._output_tokens = 0
        if style:
            from tqdm.auto import tqdm

            make = style if callable(style) else tqdm
            self._bar = make(total=total, desc="Processed prompts", dynamic_ncols=True)

    def add(self, output: RequestOutput) -> None:
        generated = sum(len(choice.token_ids) for choice in output.outputs)
        self.advance(1, len(output.prompt_token_ids), generated)

    def advance(self, prompts: int, prompt_tokens: int, output_tokens: int = 0) -> None:
        if self._bar is None:
            return
        self._prompt_tokens += prompt_tokens
        self._output_tokens += output_tokens
        elapsed_s = time.monotonic() - self._started_s
        rates = self._prompt_tokens / elapsed_s, self._output_tokens / elapsed_s
        self._bar.set_postfix_str("in {:.1f} tokens/s, out {:.1f} tokens/s".format(*rates), False)
        self._bar.update(prompts)

    def __enter__(self) -> "ProgressBar":
        return self

    def __exit__(self, *_: object) -> None:
        if self._bar is not None:
            self._bar.close()
