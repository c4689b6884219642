"""Starts `vllm serve` with moe_hal, and asks it several questions at once from an OpenAI client.

Other flags go to `vllm serve`.
"""

import argparse
import asyncio
import json
import os
from pathlib import Path
from typing import Any

from openai import AsyncOpenAI
from servers import GRANITE, Server, serving

QUESTIONS = (
    "What is the capital of France?",
    "What is a mixture of experts?",
    "Name three primary colours.",
    "Why is the sky blue?",
)


async def ask_all(server: Server, tokens: int) -> list[dict[str, Any]]:
    async with AsyncOpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0) as client:
        return await asyncio.gather(*(ask(client, server.model, question, tokens) for question in QUESTIONS))


async def ask(client: AsyncOpenAI, model: str, question: str, tokens: int) -> dict[str, Any]:
    reply: Any = await client.chat.completions.create(
        model=model,
        messages=[{"role": "user", "content": question}],
        max_completion_tokens=tokens,
        temperature=0,
        extra_body={"return_token_ids": True},
    )
    (choice,) = reply.choices
    answer = {"answer": choice.message.content, "answer_ids": choice.token_ids}
    return {"question": question, "prompt_ids": reply.prompt_token_ids, **answer}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--model", default=GRANITE, help="a name on the Hub, or a folder")
    parser.add_argument("--tokens", type=int, default=24, help="the most in an answer")
    parser.add_argument("--json", type=Path, help="also write the answers here, with their token ids")
    options, flags = parser.parse_known_args()

    with serving(options.model, flags, switch=os.environ.get("MOE_HAL_VLLM", "1")) as server:
        print(server.summary)
        answers = asyncio.run(ask_all(server, options.tokens))
    for each in answers:
        print(f"{each['question']} -> {each['answer']!r}")
    if options.json:
        options.json.write_text(json.dumps(answers))


if __name__ == "__main__":
    main()
