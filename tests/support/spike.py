"""A subject for a worker, whose run takes some memory for a moment and then frees it."""

import time


def subject(size):
    def run():
        taken = b"x" * size
        time.sleep(0.3)
        return {"size": len(taken)}

    return lambda: run
