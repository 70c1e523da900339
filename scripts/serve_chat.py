#!/usr/bin/env python3
"""Serve a split decoder to OpenAI's clients, at http://127.0.0.1:8000/v1.

    onnxsplit decoder -n 4
    python scripts/serve_chat.py decoder.parts --devices cuda:0,cuda:1

This is an example to build on. It asks for no key, and so answers this machine only. It needs
onnxsplit's `chat` extra.
"""

import argparse
import asyncio
import json
import time
import uuid
from collections.abc import AsyncIterator
from contextlib import aclosing
from pathlib import Path
from typing import Any, Literal

import numpy as np
import uvicorn
from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.middleware.trustedhost import TrustedHostMiddleware
from fastapi.responses import JSONResponse, Response, StreamingResponse
from generate_text import Words, sampler
from pydantic import BaseModel, Field
from starlette.exceptions import HTTPException

from onnxsplit import OnnxSplitError, Pipeline

Json = dict[str, Any]
CHUNK = 128  # a long prompt holds the other users up for this many tokens at a time


class Text(BaseModel):
    type: Literal["text"]
    text: str


class Message(BaseModel):
    role: Literal["system", "user", "assistant"]
    content: str | list[Text]


class Chat(BaseModel, extra="forbid"):
    """The part of OpenAI's request that is served. Anything else is refused, and not ignored."""

    messages: list[Message] = Field(min_length=1)
    model: str = ""
    max_tokens: int | None = Field(None, ge=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    temperature: float | None = Field(None, ge=0, le=2)
    top_p: float | None = Field(None, gt=0, le=1)
    seed: int | None = Field(None, ge=0)
    stop: str | list[str] | None = None
    n: Literal[1] | None = None
    stream: bool | None = None
    stream_options: dict[Literal["include_usage"], bool] | None = None
    user: str | None = None


class Answer:
    """One answer, as it is generated."""

    def __init__(self, words: Words, chat: Chat, context: int) -> None:
        """Raise HTTPException if the messages cannot be answered."""
        messages = [{"role": each.role, "content": _text_of(each)} for each in chat.messages]
        try:
            self._prompt = words.encode_chat(messages)
        except ValueError as error:
            raise HTTPException(400, str(error)) from error
        if (room := context - len(self._prompt)) < 1:
            raise HTTPException(
                400, f"the messages take {len(self._prompt)} tokens, and the context has {context}."
            )
        self._most = min(chat.max_completion_tokens or chat.max_tokens or room, room)
        temperature = 1 if chat.temperature is None else chat.temperature
        self._words, self._choose = words, sampler(temperature, chat.top_p or 1, chat.seed)
        self._stops = list(
            filter(None, [chat.stop] if isinstance(chat.stop, str) else chat.stop or [])
        )
        self._tokens: list[int] = []
        self.finish_reason = "length"

    @property
    def usage(self) -> Json:
        asked, answered = len(self._prompt), len(self._tokens)
        return {
            "prompt_tokens": asked,
            "completion_tokens": answered,
            "total_tokens": asked + answered,
        }

    async def pieces(self, pipe: Pipeline) -> AsyncIterator[str]:
        """Yield the text that each step adds. The sequence is freed however this ends."""
        new, text, sent = self._prompt, "", 0
        unsure = max(map(len, self._stops), default=1) - 1  # the end may be the start of a stop
        with pipe.sequence(chunk=CHUNK, logits_to_keep=1) as sequence:
            while len(self._tokens) < self._most:
                (logits,) = await sequence.arun(
                    ["logits"], {"input_ids": np.array([new], np.int64)}
                )
                new = [self._choose(logits[0, -1])]
                if new[0] in self._words.stop_tokens:
                    self.finish_reason = "stop"
                    break
                self._tokens += new
                text = self._words.decode(self._tokens)
                if stops := [text.index(stop) for stop in self._stops if stop in text]:
                    text, self.finish_reason = text[: min(stops)], "stop"
                    break
                sure = max(len(text.rstrip("\ufffd")) - unsure, sent)
                yield text[sent:sure]
                sent = sure
        yield text[sent:]


def _text_of(message: Message) -> str:
    content = message.content
    return content if isinstance(content, str) else "".join(part.text for part in content)


def _error(status: int, message: str) -> Json:
    kinds = {429: "rate_limit_error", 500: "server_error"}
    return {"error": {"message": message, "type": kinds.get(status, "invalid_request_error")}}


def make_app(pipe: Pipeline, words: Words, name: str, most_users: int, context: int) -> FastAPI:
    app, users = FastAPI(openapi_url=None), set[asyncio.Task[Any]]()
    # A web page could otherwise reach this server under a name of its own.
    app.add_middleware(TrustedHostMiddleware, allowed_hosts=["127.0.0.1", "localhost"])

    @app.exception_handler(HTTPException)
    def refused(_: Request, error: HTTPException) -> Response:
        return JSONResponse(_error(error.status_code, error.detail), error.status_code)

    @app.exception_handler(RequestValidationError)
    def invalid(_: Request, error: RequestValidationError) -> Response:
        faults = (
            f"{'.'.join(map(str, each['loc'][1:]))}: {each['msg']}" for each in error.errors()
        )
        return JSONResponse(_error(400, "; ".join(faults)), 400)

    @app.exception_handler(OnnxSplitError)
    def failed(_: Request, error: OnnxSplitError) -> Response:
        return JSONResponse(_error(500, str(error)), 500)

    @app.get("/v1/models")
    def models() -> Json:
        model = {"id": name, "object": "model", "created": 0, "owned_by": "local"}
        return {"object": "list", "data": [model]}

    @app.post("/v1/chat/completions")
    async def complete(chat: Chat, request: Request) -> Response:
        if len(users) >= most_users:
            raise HTTPException(429, f"{most_users} users are being served. Try again shortly.")
        answer, task = Answer(words, chat, context), asyncio.current_task()
        users.add(task)  # a request's task lasts until its response has ended, in any way
        task.add_done_callback(users.discard)
        head = {"id": f"chatcmpl-{uuid.uuid4().hex}", "created": int(time.time()), "model": name}
        if chat.stream:
            with_usage = bool(chat.stream_options and chat.stream_options["include_usage"])
            return StreamingResponse(
                events(answer, head, with_usage), media_type="text/event-stream"
            )
        text = ""
        async with aclosing(answer.pieces(pipe)) as pieces:
            async for piece in pieces:
                if await request.is_disconnected():
                    break
                text += piece
        message = {"role": "assistant", "content": text}
        choice = {"index": 0, "message": message, "finish_reason": answer.finish_reason}
        return JSONResponse(
            head | {"object": "chat.completion", "choices": [choice], "usage": answer.usage}
        )

    async def events(answer: Answer, head: Json, with_usage: bool) -> AsyncIterator[str]:
        def event(content: Json) -> str:
            return f"data: {json.dumps(head | {'object': 'chat.completion.chunk'} | content)}\n\n"

        def delta(change: Json, finish_reason: str | None = None) -> str:
            return event(
                {"choices": [{"index": 0, "delta": change, "finish_reason": finish_reason}]}
            )

        yield delta({"role": "assistant", "content": ""})
        try:
            async with aclosing(answer.pieces(pipe)) as pieces:
                async for piece in pieces:
                    if piece:
                        yield delta({"content": piece})
        except OnnxSplitError as error:
            yield event(_error(500, str(error)))
            return
        yield delta({}, answer.finish_reason)
        if with_usage:
            yield event({"choices": [], "usage": answer.usage})
        yield "data: [DONE]\n\n"

    return app


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("parts", type=Path, help="a parts folder, with its tokenizer")
    add("--devices", type=lambda text: text.split(","), metavar="cuda:0,cuda:1")
    add("--port", type=int, default=8000)
    add("--max-users", type=int, default=16, help="the answers to generate at once")
    add("--max-context", type=int, default=2048, help="the tokens of a prompt and its answer")
    options = parser.parse_args()
    if not (path := options.parts / "tokenizer.json").is_file():
        parser.error(f"there is no {str(path)!r}. Split the model's folder")
    if not (words := Words(path)).template:
        parser.error("the model's tokenizer has no chat template")
    context = min(options.max_context, words.context or options.max_context)
    try:
        pipe = Pipeline(options.parts, options.devices, max_batch=options.max_users)
    except OnnxSplitError as error:
        parser.error(str(error))
    with pipe:
        app = make_app(pipe, words, options.parts.resolve().name, options.max_users, context)
        uvicorn.run(app, host="127.0.0.1", port=options.port)


if __name__ == "__main__":
    main()
