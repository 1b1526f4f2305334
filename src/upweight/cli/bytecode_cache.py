"""Cache the bytecode of the methods that `dataclasses` and `namedtuple` generate from text.

Python caches that of modules, but compiles these in every process: a sixth of a short command.
"""

import collections
import dataclasses
import marshal
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from upweight.base.jit.cache import CacheEntry


@contextmanager
def cache_generated_bytecode() -> Iterator[None]:
    """Shadow `exec` and `eval` in those two modules. If they stop using them, nothing is cached.

    Bytecode is keyed by its whole source and by the interpreter, so it cannot be stale.
    """
    interpreter = f"{sys.version} {sys.flags.optimize}".encode()
    entry = CacheEntry(f"generated-{sys.implementation.cache_tag}", interpreter)
    bytecodes: dict[str, bytes] = marshal.loads(payload) if (payload := entry.read()) else {}
    stored_count = len(bytecodes)

    def add_cache(run: Callable[..., Any]) -> Callable[..., Any]:
        def run_cached(source: str, *namespaces: Any) -> Any:
            if (key := f"{run.__name__} {source}") not in bytecodes:
                bytecodes[key] = marshal.dumps(compile(source, "<string>", run.__name__))
            return run(marshal.loads(bytecodes[key]), *namespaces)

        return run_cached

    vars(dataclasses)["exec"], vars(collections)["eval"] = add_cache(exec), add_cache(eval)
    try:
        yield
    finally:
        del vars(dataclasses)["exec"], vars(collections)["eval"]
        if len(bytecodes) > stored_count:
            entry.write(marshal.dumps(bytecodes))
