"""Making a decorator of a context that sets the mode, for every kind of function."""

import functools
import inspect
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, TypeVar, cast

from minitensor.base import mode

Function = TypeVar("Function", bound=Callable[..., Any])


def within(context: Callable[[], AbstractContextManager[Any]], function: Function) -> Function:
    """The function with its body in the context. A generator leaves it at each `yield`, and enters it again after."""

    def plain(*args: Any, **kwargs: Any) -> Any:
        before = mode.current()
        try:
            with context():
                return function(*args, **kwargs)
        except BaseException:  # Ctrl-C may have cut short the context's own entry or exit
            mode.restore(before)
            raise

    async def awaiting(*args: Any, **kwargs: Any) -> Any:
        with context():  # other tasks have modes of their own
            return await function(*args, **kwargs)

    def generating(*args: Any, **kwargs: Any) -> Any:
        generator = function(*args, **kwargs)
        resume, value = generator.send, None
        while True:
            try:
                with context():
                    item = resume(value)
            except StopIteration as end:
                return end.value
            try:
                resume, value = generator.send, (yield item)
            except BaseException as error:  # closing arrives as GeneratorExit, and is passed on too
                resume, value = generator.throw, error

    async def generating_awaited(*args: Any, **kwargs: Any) -> Any:
        generator = function(*args, **kwargs)
        resume, value = generator.asend, None
        while True:
            try:
                with context():
                    item = await resume(value)
            except StopAsyncIteration:
                return
            try:
                resume, value = generator.asend, (yield item)
            except BaseException as error:
                resume, value = generator.athrow, error

    kinds = (
        (inspect.iscoroutinefunction, awaiting),
        (inspect.isgeneratorfunction, generating),
        (inspect.isasyncgenfunction, generating_awaited),
    )
    return cast(Function, functools.wraps(function)(next((x for is_kind, x in kinds if is_kind(function)), plain)))
