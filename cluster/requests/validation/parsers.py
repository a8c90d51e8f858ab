"""Which parsers a model gets: those of its chat template, unless a flag names others."""

from lockstep.cluster.requests.parsers.formats import CALL_FORMATS, THOUGHT_FORMATS
from lockstep.cluster.requests.prompts.detection import Formats
from lockstep.cluster.requests.prompts.options import AUTO
from lockstep.protos.config import RequestConfig
from lockstep.protos.model import ResolvedModel

# The first release served these families with no parser unless it was given one. Programs that
# were written against it still get replies of that shape, so this list never grows.
_FIRST_FAMILIES = (
    *("gemma2", "gemma3", "gemma3_text", "glm", "glm4", "gpt2", "llama", "mistral", "mixtral"),
    *("opt", "phi3", "qwen2", "qwen3", "qwen3_moe"),
)


class ParserChoice:
    """The flags and the model's family, which are the same for every request."""

    def __init__(self, config: RequestConfig, model: ResolvedModel) -> None:
        self._tool_flag = config.tool_call_parser or AUTO
        self._thought_flag = config.reasoning_parser or AUTO
        self.is_first_family = model.hf_config.get("model_type", "llama") in _FIRST_FAMILIES
        self.always_splits = config.reasoning_parser is not None or not self.is_first_family
        self.always_calls = config.enable_auto_tool_choice

    def formats(self, own: Formats) -> Formats:
        """The formats in use, given the template's `own`."""
        return Formats(
            own.calls if self._tool_flag == AUTO else CALL_FORMATS.get(self._tool_flag),
            own.thought if self._thought_flag == AUTO else THOUGHT_FORMATS.get(self._thought_flag),
        )

    def describe(self, own: Formats) -> str | None:
        """The choice, for the log. None if the template has no format and no flag names one."""
        calls, thought = self.formats(own)
        if calls is None and thought is None and self._tool_flag == self._thought_flag == AUTO:
            return None
        tool_name, thought_name = (
            f"{form.name if form else 'none'} (from the chat template)" if flag == AUTO else flag
            for form, flag in ((calls, self._tool_flag), (thought, self._thought_flag))
        )
        line = f"Tool call parser: {tool_name}. Reasoning parser: {thought_name}"
        if thought is not None and not self.always_splits:
            line += ", which chat completions use only with --reasoning-parser auto"
        return line
