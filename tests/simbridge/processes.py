import time

import psutil

PATIENCE = 300  # Seconds. It only keeps a failure from hanging the tests.


def alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.02)
    return condition()


def wait_until_gone(processes):
    return wait_until(lambda: not any(map(alive, processes)))
