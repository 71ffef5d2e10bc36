"""A thread that runs the tasks of one owner."""

import threading
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from queue import SimpleQueue
from typing import Any, TypeVar

T = TypeVar("T")
_Task = tuple[Future[Any], Callable[[], Any]]

_STACK_SIZE_LOCK = threading.Lock()  # the size of new stacks is a setting of the whole process


class TaskThread:
    """Runs tasks in order, until this object is dropped. A `stack_bytes` of 0 is the default size.

    A ThreadPoolExecutor would refuse work once the program's main thread has returned.
    """

    def __init__(self, name: str, stack_bytes: int = 0) -> None:
        self._tasks: SimpleQueue[_Task | None] = SimpleQueue()
        thread = threading.Thread(target=_serve, args=[self._tasks], name=name, daemon=True)
        with _STACK_SIZE_LOCK:
            previous_size = threading.stack_size(stack_bytes)
            try:
                thread.start()
            finally:
                threading.stack_size(previous_size)
        weakref.finalize(self, self._tasks.put, None)

    def submit(self, function: Callable[[], T]) -> Future[T]:
        future: Future[T] = Future()
        self._tasks.put((future, function))
        return future


def _serve(tasks: SimpleQueue[_Task | None]) -> None:
    while (task := tasks.get()) is not None:
        _run(*task)
        del task  # an idle thread must keep nothing alive, or it would never be dropped


def _run(future: Future[Any], function: Callable[[], Any]) -> None:
    if not future.set_running_or_notify_cancel():
        return
    try:
        future.set_result(function())
    except Exception as error:
        future.set_exception(error)
        del future  # or the error's traceback would form a cycle, and keep the task's memory
