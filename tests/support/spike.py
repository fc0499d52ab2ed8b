"""A workload for a worker, whose run takes some memory for a moment and then frees it."""

import time


def workload(size):
    def run():
        taken = b"x" * size
        time.sleep(0.3)
        return {"size": len(taken)}

    return lambda: run
