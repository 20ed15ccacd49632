"""The operator of `examples/webapp` as it ships, with a count of its reconciles and no Lease."""

import asyncio
import signal

from benchmarks.contenders import probe
from benchmarks.contenders.scenario import play
from examples.webapp import main


def operate(namespace, count, **_):
    tally, reconcile = probe.Tally(count, "reconciled"), main.reconcile

    async def counted(key, ctx):
        await reconcile(key, ctx)
        tally.add(key.name, "")

    main.reconcile = counted
    manager = main.manager(lease=None, http="127.0.0.1:0", metrics=None, namespaces=[namespace])

    def resync():
        nonlocal tally
        tally = probe.Tally(count, "resynced")
        manager.runnables[0].enqueue_all()

    async def scenario():
        asyncio.get_running_loop().add_signal_handler(signal.SIGUSR1, resync)
        await asyncio.Event().wait()

    play(manager, scenario)


if __name__ == "__main__":
    operate(**probe.settings())
