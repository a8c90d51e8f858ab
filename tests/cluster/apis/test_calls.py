"""What the runner tells the back end about a call."""

from tests.support.backends import scripted_layer
from tests.support.doors import serving


def test_the_prompts_of_one_call_take_turns_as_one():
    scripted = scripted_layer("Hello")
    with serving(scripted.layer) as site:
        for _ in range(2):
            site.complete(prompt=["a", "b", "c"], max_tokens=1)
    callers = [submission.caller for submission in scripted.backend.submissions]
    assert callers == [callers[0]] * 3 + [callers[3]] * 3 and callers[0] != callers[3]
