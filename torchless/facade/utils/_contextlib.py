"""Context managers that are decorators too."""

import functools
import inspect
from collections.abc import Callable, Generator
from typing import Any, Self


class _DecoratorContextManager:
    def __enter__(self) -> None:
        raise NotImplementedError

    def __exit__(self, *exception: object) -> None:
        raise NotImplementedError

    def clone(self) -> Self:
        return type(self)()

    def __call__(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            with self.clone():
                return function(*args, **kwargs)

        def iterate(*args: Any, **kwargs: Any) -> Generator[Any, Any, Any]:
            """The switch holds while the generator runs, and not while its consumer does."""
            generator = function(*args, **kwargs)
            resume, message = generator.send, None
            while True:
                try:
                    with self.clone():
                        item = resume(message)
                except StopIteration as end:
                    return end.value
                try:
                    resume, message = generator.send, (yield item)
                except BaseException as error:
                    resume, message = generator.throw, error

        return functools.wraps(function)(iterate if inspect.isgeneratorfunction(function) else call)


class _NoParamDecoratorContextManager(_DecoratorContextManager):
    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        used_as_bare_decorator = len(args) == 1 and callable(args[0])
        return cls()(args[0]) if used_as_bare_decorator else object.__new__(cls)
