"""A progress bar for each stage."""

import functools
import itertools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn

Advance = Callable[[int, float | None], None]


class Bars:
    """`transient` bars vanish when they are done, as suits the many points of a sweep."""

    def __init__(self, console: Console, shown: bool, transient: bool = False) -> None:
        self.console = console
        self.shown = shown and (console.is_terminal or not transient)
        self.transient = transient
        self._next_part: Callable[[], Advance] | None = None

    @contextmanager
    def in_parts(self, name: str, count: int) -> Iterator[None]:
        """The stages that run meanwhile share one bar."""
        with ExitStack() as opened:
            whole, done = functools.cache(lambda: opened.enter_context(self._bar(name))), itertools.count()

            def next_part() -> Advance:
                advance, before = whole(), next(done)
                return lambda step, steps: advance(100 * before + 100 * step // int(steps or step + 1), 100 * count)

            self._next_part = next_part
            try:
                yield
            finally:
                self._next_part = None
        if count and not whole.cache_info().currsize:
            self.cached(name)

    def stage(self, name: str) -> AbstractContextManager[Advance]:
        return self._bar(name) if self._next_part is None else nullcontext(self._next_part())

    @contextmanager
    def _bar(self, name: str) -> Iterator[Advance]:
        columns = TextColumn("{task.description:<13}"), BarColumn(), TaskProgressColumn(), TimeElapsedColumn()
        bar = Progress(
            *columns, console=self.console, disable=not self.shown, transient=self.transient, refresh_per_second=4
        )
        task = bar.add_task(name, total=None)
        if self.shown:
            bar.start()
        try:
            yield lambda done, total: bar.update(task, completed=done, total=total)
            bar.update(task, completed=1, total=1)
        finally:
            if self.shown:
                bar.stop()

    def cached(self, name: str) -> None:
        if self.shown and not self.transient and self._next_part is None:
            self.console.print(f"{name:<13} from the cache", style="dim")
