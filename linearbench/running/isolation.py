"""Run users' code in a child process, so that a crash or a hang is a result and not the end."""

import multiprocessing
import os
import signal
import threading
import traceback
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from typing import Any

from linearbench.errors import UsageError

_START_UP_S = 300  # importing torch from a cold network disk


class WorkerLost(Exception):
    def __init__(self, status: str, detail: str):
        super().__init__(detail)
        self.status = status


def messages(target: Callable[..., None], *args: Any, timeout: float) -> Iterator[Any]:
    """Call `target` with a `send` function and `args` in a child, and yield what it sends.

    Raises `WorkerLost` if the child dies, or is silent for `timeout` seconds.
    """
    context = multiprocessing.get_context("spawn")
    receiver, sender = context.Pipe(duplex=False)
    child = context.Process(target=_child, args=(sender, target, args))
    child.start()
    sender.close()
    try:
        patience = max(timeout, _START_UP_S)
        while receiver.poll(patience):
            patience = timeout
            kind, payload = receiver.recv()
            if kind == "done":
                child.join(10)  # so that it can clean up; a thread that it left behind is not waited for
                return
            if kind == "error":
                raise payload
            yield payload
        raise WorkerLost("timeout", f"no answer for {timeout:g} s (see --timeout)")
    except EOFError:
        child.join()
        code = child.exitcode or 0
        if -code == getattr(signal, "SIGKILL", None):
            raise WorkerLost("killed", "the process was killed, most likely for its memory") from None
        how = f"died of {signal.Signals(-code).name}" if code < 0 else f"exited with code {code}"
        raise WorkerLost("crashed", f"the process {how}") from None
    finally:
        child.kill()
        child.join()
        receiver.close()


def _child(pipe: Connection, target: Callable[..., None], args: tuple[Any, ...]) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent decides what Ctrl-C does
    threading.Thread(target=_die_with_parent, daemon=True).start()
    os.dup2(2, 1)  # what a layer prints must not get into our tables
    try:
        target(lambda item: pipe.send(("message", item)), *args)
    except (UsageError, OSError) as error:
        pipe.send(("error", error))
    except Exception:
        pipe.send(("error", RuntimeError(f"the worker failed:\n{traceback.format_exc()}")))
    else:
        print(end="", flush=True)
        pipe.send(("done", None))


def _die_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)
