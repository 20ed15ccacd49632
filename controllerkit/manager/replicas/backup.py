"""Renewing a Lease from another thread, on a new connection, when the ordinary renewals cannot.

That is while the event loop is blocked, and just before the deadline, when the last ordinary
renewal may hang on a dead connection. These renewals compare and swap like the ordinary ones, so
they are just as safe. They stop for good once the loop has been blocked for `block_timeout`, so a
hung process does not keep its Lease.
"""

import asyncio
from typing import TYPE_CHECKING

from controllerkit.manager.loop_thread import LoopThread
from controllerkit.manager.replicas.leases import Leases, clock
from controllerkit.manager.watchdog import Watchdog

if TYPE_CHECKING:
    from controllerkit.manager.replicas.holder import LeaseHolder

_LONGEST_TICK_SECONDS = 0.5
_ANSWER_SECONDS = 0.05


async def back_up(held: "LeaseHolder", leases: Leases, watchdog: Watchdog) -> None:
    """Run the backup thread until this is cancelled, or the Lease has been lost."""
    async with LoopThread(f"lease {held.name}") as thread:
        await thread.run(_renew_when_needed(held, leases, watchdog))


async def _renew_when_needed(held: "LeaseHolder", leases: Leases, watchdog: Watchdog) -> None:
    period, deadline = leases.settings.retry_period, leases.settings.renew_deadline
    slack = min(period / 2, (deadline - period) / 4)
    # Halfway through the second ordinary attempt. Any sooner, and a server that is only slow would
    # have the two renewals conflict with each other.
    last_chance = deadline - (deadline - period) / 4
    while held.valid:
        age = clock() - held.renewed_at
        if watchdog.stuck:
            held.abandon(f"{watchdog.describe()}, which is longer than block_timeout")
        elif age > period + slack and not watchdog.ping().wait(min(slack, _ANSWER_SECONDS)):
            await _renew(held, leases, "cannot renew the lease while the event loop is blocked")
        elif age > last_chance:
            await _renew(held, leases, "cannot renew the lease; still trying")
        await asyncio.sleep(min(slack / 2, _LONGEST_TICK_SECONDS))


async def _renew(held: "LeaseHolder", leases: Leases, warning: str) -> None:
    """Renew once. The watch may be stalled too, so list first to see that no Lease was taken."""
    sent, needed = clock(), (held.name, *held.dependent_leases())
    renewed_at = held.renewed_at
    try:
        async with leases.on_this_loop() as here:
            found = await here.read_all()
            still_needed = held.valid and held.renewed_at == renewed_at
            if still_needed and all(here.is_mine(found.get(name)) for name in needed):
                await here.claim(held.name, found[held.name], held.labels)
                held.extend(sent)
    except Exception as error:  # Not fatal: an ordinary renewal may yet succeed in time.
        leases.warn(warning, error)
