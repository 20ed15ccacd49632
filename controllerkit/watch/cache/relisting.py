"""Bringing a cache level with the server on demand, as before a takeover."""

import asyncio
from collections import deque

from controllerkit.watch.cache.cache import Cache
from controllerkit.watch.cache.namespace_informer import UNREADABLE, Contents, NamespaceInformer

# With fewer objects, listing them is as quick as proving that the watch is current.
_WORTH_A_PROBE = 500


async def relist(cache: Cache, patience: float | None = None) -> None:
    """Return once the cache holds everything that the server did at the time of the call.

    It does not wait for a part that is forbidden, not served or stopped, which serves no reads
    anyway. A part that is still failing after `patience` seconds is marked stale instead, and
    serves no reads until its list arrives.
    """
    await _list_again(cache, list(cache.informers.values()), patience)


async def catch_up(cache: Cache, patience: float | None = None) -> None:
    """As `relist`, but skip the parts whose watch proves them current."""
    informers = list(cache.informers.values())
    if len(cache.entries()) >= _WORTH_A_PROBE * len(informers):
        proofs = await asyncio.gather(*(each.proves_current() for each in informers))
        informers = [each for each, proof in zip(informers, proofs, strict=True) if not proof]
    await _list_again(cache, informers, patience)


def distrust(cache: Cache) -> None:
    """List again, and serve no read until that is done. It does not wait."""
    for informer in list(cache.informers.values()):
        informer.relist()
        informer.mark_stale()


async def _list_again(
    cache: Cache, informers: list[NamespaceInformer], patience: float | None
) -> None:
    wanted = {each: each.relist() for each in informers}
    waiting = deque(wanted)

    def is_behind(each: NamespaceInformer) -> bool:
        is_ours = not cache.closed and cache.informers.get(each.namespace) is each
        readable = each.reflector.state not in UNREADABLE
        return is_ours and readable and each.last_list < wanted[each]

    def all_listed() -> bool:
        """This is asked at each change of any namespace, so it must not go over all."""
        while waiting and not is_behind(waiting[0]):
            waiting.popleft()
        return not waiting and not any(map(is_behind, wanted))

    def is_over() -> bool:
        if all_listed():
            return True
        behind = filter(is_behind, waiting or wanted)
        return patience is not None and all(each.reflector.error for each in behind)

    if patience is not None and all(each.contents is Contents.INCOMPLETE for each in wanted):
        return  # Reads wait for the first sync anyway, and `relist` has restarted its list.
    await cache.changed.until(all_listed, 0 if cache.stale else patience)
    await cache.changed.until(is_over)
    for informer in list(filter(is_behind, wanted)):
        informer.mark_stale()
