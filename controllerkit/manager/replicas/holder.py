"""Holding one Lease, from winning it to releasing or losing it. Each term has a new holder.

The holder counts the Lease as `valid` for `renew_deadline` from when it *sent* its last successful
renewal. Others wait the longer `duration` from when they *saw* that renewal, so two replicas never
both believe that they hold it.
"""

import asyncio
import threading
from collections.abc import Awaitable, Callable, Collection, Mapping

from controllerkit._tasks import Supervisor
from controllerkit.errors import Conflict, Error, LeadershipLost, NotFound
from controllerkit.manager.replicas.backup import back_up
from controllerkit.manager.replicas.leases import Leases, Record, clock
from controllerkit.manager.watchdog import Watchdog

_ATTEMPTS_AFTER_CONFLICTS = 3


class LeaseHolder:
    """`on_lost` is called at most once, straight from the event loop.

    If that loop is blocked or its renewals hang, a backup thread renews. It may use `valid`,
    `renewed_at`, `extend` and `abandon`. `dependent_leases` names the shards' Leases, which are not
    renewed: each is valid for as long as this one is.
    """

    _loop: asyncio.AbstractEventLoop

    def __init__(
        self,
        leases: Leases,
        name: str,
        labels: Mapping[str, str],
        on_lost: Callable[[BaseException], None],
        watchdog: Watchdog,
        dependent_leases: Callable[[], Collection[str]] = tuple,
    ) -> None:
        self.name = name
        self.labels = labels
        self.found_deleted = False
        self.dependent_leases = dependent_leases
        self._watchdog = watchdog
        self._leases = leases
        self._settings = leases.settings
        self._on_lost = on_lost
        self._record: Record | None = None
        self._may_hold = (
            False  # True from the first claim, since one with no reply may have landed.
        )
        self._valid_until = float("-inf")
        self._lock = threading.Lock()  # Held to change `_valid_until`.
        self._last_error: Error | str | None = None
        self._alarm: asyncio.TimerHandle | None = None
        self._tasks: Supervisor[str] = Supervisor(lambda _, error: self._lose(error))

    def __str__(self) -> str:
        return f'the Lease "{self._leases.namespace}/{self.name}"'

    @property
    def valid(self) -> bool:
        return clock() < self._valid_until

    @property
    def renewed_at(self) -> float:
        return self._valid_until - self._settings.renew_deadline

    def extend(self, sent: float) -> None:
        """Record a successful renewal that was `sent` then, unless the deadline has passed."""
        with self._lock:
            if self.valid:
                self._valid_until = max(self._valid_until, sent + self._settings.renew_deadline)

    def abandon(self, cause: str) -> None:
        """Close the fence at once, and tell the event loop whenever it runs again."""
        with self._lock:
            self._valid_until, self._last_error = float("-inf"), cause
        self._loop.call_soon_threadsafe(self._lose, LeadershipLost(f"{self} was given up: {cause}"))

    def held_by_another(self) -> Record | None:
        """The Lease, while another holds it and it has not run out."""
        seen = self._leases.get(self.name)
        held = seen and seen.holder not in ("", self._leases.identity) and clock() < seen.expires
        return seen if held else None

    async def win(self) -> None:
        """Return once the Lease is ours. It is then renewed until `stop`."""
        leases = self._leases
        while True:
            while other := self.held_by_another():
                await leases.wait(other.expires)
            seen = leases.get(self.name)
            sent, self._may_hold = clock(), True
            try:
                self._record = await leases.claim(self.name, seen, self.labels)
            except Error as error:
                leases.warn("cannot take the lease; still trying", error)
            else:
                if clock() < sent + self._settings.renew_deadline:
                    break
            await leases.wait_past(self.name, seen)
        self._loop = asyncio.get_running_loop()
        self._valid_until = sent + self._settings.renew_deadline
        self._set_alarm()
        self._tasks.spawn("renewals", self._renew(sent + self._settings.retry_period))
        self._tasks.spawn("backup", back_up(self, leases, self._watchdog))

    async def stop(self) -> None:
        """Renew no more. Unless `vacate` follows, the Lease runs out by itself."""
        self._end()
        await self._tasks.close()

    async def vacate(self) -> Record | None:
        """After `stop`, free the Lease for the next holder. Return it, if it was ours."""
        return await self._last_write(self._leases.vacate)

    async def label(self, labels: Mapping[str, str]) -> None:
        """After `stop`, renew one last time, with these labels."""
        await self._last_write(lambda over: self._leases.claim(self.name, over, labels))

    async def _last_write(self, write: Callable[[Record], Awaitable[Record]]) -> Record | None:
        try:
            return await self._rewrite(write) if self._may_hold else None
        except LeadershipLost:
            return None

    async def _renew(self, due: float) -> None:
        leases, period = self._leases, self._settings.retry_period
        while True:
            seen = leases.get(self.name)
            # If the watch shows another holder, it may only be lagging. So renew early, and let the
            # server's answer decide.
            while clock() < due and ((now := leases.get(self.name)) is seen or leases.is_mine(now)):
                await leases.wait(due)
            sent = clock()
            if not self.valid:
                raise self._lapse()
            try:
                await self._rewrite(self._renew_over)
            except LeadershipLost as error:
                self._lose(error)
                return
            except Error as error:
                self._last_error, due = error, sent + period / 4
                if self.renewed_at < sent:  # Otherwise it hung because the loop was blocked.
                    leases.warn("cannot renew the lease; still trying", error)
                continue
            if not self.valid:
                raise self._lapse()
            self._last_error, due = None, sent + period

    async def _renew_over(self, record: Record) -> Record:
        """A renewal counts from its own write, not from an earlier one that met a conflict."""
        sent = clock()
        renewed = await self._leases.claim(self.name, record, self.labels)
        self.extend(sent)
        return renewed

    async def _rewrite(self, write: Callable[[Record], Awaitable[Record]]) -> Record:
        """Write over our Lease. After a conflict, read it and try again if it is still ours.

        The cause may be harmless: somebody added a label, or an earlier write of ours landed late.
        """
        record = self._record
        for _ in range(_ATTEMPTS_AFTER_CONFLICTS):
            if record is None:
                record = await self._leases.read(self.name)
                if record is None:
                    self.found_deleted = True
                    raise LeadershipLost(f"{self} was deleted")
                if not self._leases.is_mine(record):
                    holder = repr(record.holder) if record.holder else "nobody"
                    raise LeadershipLost(f"{self} is now held by {holder}")
                self._record = record
            try:
                self._record = await write(record)
            except (Conflict, NotFound):
                record = self._record = None
            else:
                return self._record
        raise Error(f"something else keeps changing {self}")

    def _set_alarm(self) -> None:
        # A timer, not a task: after a freeze it fires before any run that slept can go on.
        if self.valid or self._alarm is None:
            self._alarm = self._loop.call_later(
                max(self._valid_until - clock(), 0), self._set_alarm
            )
        else:
            self._lose(self._lapse())

    def _lapse(self) -> LeadershipLost:
        cause = self._last_error or "the process was frozen, or a call held the GIL"
        seconds = self._settings.renew_deadline
        return LeadershipLost(f"{self} was not renewed for {seconds:g} s: {cause}")

    def _lose(self, error: BaseException) -> None:
        if self._alarm is not None:
            self._end()
            self._may_hold = False
            self._tasks.cancel("renewals", "backup")
            self._on_lost(error)

    def _end(self) -> None:
        with self._lock:
            self._valid_until = float("-inf")
        if self._alarm is not None:
            self._alarm.cancel()
            self._alarm = None
