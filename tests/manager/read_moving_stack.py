"""Asks what blocks a loop whose stack keeps changing, amid garbage whose finalizers sleep."""

import asyncio
import gc
import threading
import time

from controllerkit.manager.watchdog import Watchdog


class Garbage:
    def __init__(self):
        self.cycle = self

    def __del__(self):
        time.sleep(0.0002)


def small_frames(depth):
    return small_frames(depth - 1) if depth else time.sleep(0)


def large_frames(depth, a=0, b=0, c=0, d=0, e=0):
    return large_frames(depth - 1) if depth else time.sleep(0)


async def main():
    def ask():
        for turn in range(1000):
            gc.set_threshold(1 + turn % 40)
            Garbage()
            answers.append(watchdog.describe())

    watchdog, answers = Watchdog(70), []
    with watchdog:
        (asking := threading.Thread(target=ask)).start()
        while asking.is_alive():
            small_frames(30)
            large_frames(17)
    print(sum(answer.endswith(" in main") for answer in answers), gc.isenabled())


asyncio.run(main())
