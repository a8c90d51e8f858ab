"""One framework's loop with one tool, for scripts/check/agents: NAME MODEL TASK.

The server's address and key come from the SDKs' usual variables. It prints the final answer.
"""

import asyncio
import sys
from pathlib import Path

INSTRUCTIONS = "Use your tools."


def secret() -> str:
    """Returns the secret."""
    return Path("secret.txt").read_text()


async def agents_sdk(way: str, model: str, task: str) -> str:
    from agents import Agent, Runner, function_tool

    agent = Agent("teller", instructions=INSTRUCTIONS, model=model, tools=[function_tool(secret)])
    if way != "stream":
        return (await Runner.run(agent, task)).final_output
    result = Runner.run_streamed(agent, task)
    async for _ in result.stream_events():
        pass
    return result.final_output


async def langchain(api: str, model: str, task: str) -> str:
    from langchain.agents import create_agent

    if api == "messages":
        from langchain_anthropic import ChatAnthropic

        chat = ChatAnthropic(model=model, streaming=True)
    else:
        from langchain_openai import ChatOpenAI

        chat = ChatOpenAI(model=model, streaming=True, use_responses_api=api == "responses")
    agent = create_agent(chat, [secret], system_prompt=INSTRUCTIONS)
    return (await agent.ainvoke({"messages": [("user", task)]}))["messages"][-1].text


async def pydantic_ai(api: str, model: str, task: str) -> str:
    from pydantic_ai import Agent

    kind = {"chat": "openai-chat", "responses": "openai-responses", "messages": "anthropic"}[api]
    agent = Agent(f"{kind}:{model}", instructions=INSTRUCTIONS, tools=[secret])
    return (await agent.run(task)).output


if __name__ == "__main__":
    name, model, task = sys.argv[1:]
    loops = {"agents-sdk": agents_sdk, "langchain": langchain, "pydantic-ai": pydantic_ai}
    start = next(each for each in loops if name.startswith(each))
    print(asyncio.run(loops[start](name.removeprefix(start).lstrip("-"), model, task)))
