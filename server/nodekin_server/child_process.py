"""Makes a child process exit when its parent does, even if the parent is killed."""

import multiprocessing
import os
import threading


def exit_with_parent() -> None:
    """Starts a thread that terminates this process when its parent process exits.

    Unless `multiprocessing` started this process, its standard input must be a pipe that the parent
    keeps open.
    """

    def wait_for_parent() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
        else:
            os.read(0, 1)  # returns when the parent's end of the pipe is closed
        os._exit(1)

    threading.Thread(target=wait_for_parent, daemon=True).start()
