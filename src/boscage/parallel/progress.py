"""A progress bar on standard error."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

from boscage.parallel.worker_context import current_worker_context


@contextmanager
def open_progress_bar(title: str, is_enabled: bool) -> Iterator[Callable[[int, int | None, str], None]]:
    """Yield a function `update(completed, total, description)` that updates a progress bar.

    `total` is the maximum number of steps, or None if it is unknown. A cluster worker sends updates to the client.
    """
    if not is_enabled:
        yield lambda completed, total, description: None
        return
    if worker_context := current_worker_context.get():
        yield partial(worker_context.call_client, "progress", title)
        return
    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

    columns = (
        TextColumn(title),
        BarColumn(),
        MofNCompleteColumn(),
        TimeElapsedColumn(),
        TextColumn("{task.description}"),
    )
    with Progress(*columns, console=Console(stderr=True), redirect_stdout=False, refresh_per_second=4) as progress:
        task_id = progress.add_task("", total=None)

        def update_progress(completed: int, total: int | None, description: str) -> None:
            progress.update(task_id, completed=completed, total=total, description=description)

        yield update_progress
