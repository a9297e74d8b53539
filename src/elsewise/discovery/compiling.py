"""How discovery's inner loops are compiled."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numba
from llvmlite import ir
from numba.core import event
from numba.extending import intrinsic

from elsewise.progress import progress_bar


def compiled(function: Callable[..., Any]) -> Any:
    """Compile on first call, to run without the interpreter's lock, and cache on disk if we can."""
    return _cached(numba.njit, nogil=True, no_cfunc_wrapper=True)(function)


def inner(function: Callable[..., Any]) -> Any:
    """For a function that only compiled code may call. Without a wrapper, it compiles faster."""
    options: dict[str, Any] = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True}
    return numba.njit(function, error_model="numpy", **options)


def callback(function: Callable[..., float], *examples: Any) -> Any:
    """Compile for arguments like `examples`, to be run by `call_at(result.address, ...)`.

    Numba otherwise optimises a function again inside each of its callers, and their callers.
    """
    signature = numba.float64(*map(numba.typeof, examples))
    if (function, signature) not in _callbacks:
        _callbacks[function, signature] = _cached(numba.cfunc, signature)(function)
    return _callbacks[function, signature]


# Keeping them alive keeps their addresses valid.
_callbacks: dict[tuple[Any, Any], Any] = {}


def _call_at(_: Any, address: Any, first: Any, second: Any, third: Any) -> Any:
    """Run a `callback` of three arguments, which must have the types of its examples."""

    def generate(_context: Any, builder: Any, _signature: Any, values: Any) -> Any:
        pointer, *arguments = values
        function = ir.FunctionType(ir.DoubleType(), [argument.type for argument in arguments])
        return builder.call(builder.inttoptr(pointer, function.as_pointer()), arguments)

    return numba.float64(address, first, second, third), generate


call_at: Any = intrinsic(_call_at)


def _cached(compiler: Any, *arguments: Any, **options: Any) -> Callable[..., Any]:
    def decorate(function: Callable[..., Any]) -> Any:
        try:
            return compiler(*arguments, cache=True, error_model="numpy", **options)(function)
        except RuntimeError:
            # Numba can write neither beside the source nor in a home folder. A shared temporary
            # folder would not do, because its cache holds code that it loads and runs.
            return compiler(*arguments, error_model="numpy", **options)(function)

    return decorate


class _CompilationBar(event.Listener):
    """Open while a function compiles. Numba compiles one at a time, with those that it calls."""

    def __init__(self) -> None:
        self.stack, self.started, self.finished = ExitStack(), 0, 0

    def on_start(self, _: event.Event) -> None:
        if self.started == self.finished:
            self.started = self.finished = 0
            self.report = self.stack.enter_context(progress_bar("Compiling, on first use only"))
        self.started += 1

    def on_end(self, _: event.Event) -> None:
        self.finished += 1
        self.report(self.finished / (self.started + 1))
        if self.started == self.finished:
            self.stack.close()


@contextmanager
def showing_compilation() -> Iterator[None]:
    with event.install_listener("numba:compile", _CompilationBar()):
        yield
