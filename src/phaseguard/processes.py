"""Setup shared by all worker processes."""

import os
import threading
import time

import torch

_PARENT_POLL_SECONDS = 0.2


def initialize_worker(parent_pid: int, thread_count: int) -> None:
    def exit_with_parent() -> None:
        # An orphaned worker would keep its memory, and the lock on its run directory.
        while os.getppid() == parent_pid:
            time.sleep(_PARENT_POLL_SECONDS)
        os._exit(1)

    threading.Thread(target=exit_with_parent, daemon=True).start()
    torch.set_num_threads(thread_count)
    os.dup2(2, 1)  # standard output is reserved for the parent's result
