"""A script that leads a process group, and ends the group when its parent goes away.

It takes the parent's process id, and a folder to remove afterwards. The parent holds the other end
of standard input, which the kernel closes however the parent ends.
"""

import os
import select
import shutil
import signal
import sys
import time


def main(parent: int, folder: str) -> None:
    for number in (signal.SIGHUP, signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    # A fork of the parent may keep the pipe open, so look at the parent too.
    while os.getppid() == parent and not select.select([0], [], [], 1)[0]:
        pass
    group = os.getpid()
    if os.fork():
        os.wait()
        return
    # Only a process outside the group can go on to remove the folder.
    os.setsid()
    os.killpg(group, signal.SIGKILL)
    for _ in range(10):
        shutil.rmtree(folder, ignore_errors=True)
        if not os.path.exists(folder):
            return
        time.sleep(0.1)


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2])
