"""Who should hold which shard. Each replica works this out alone, and all get the same answer.

Shares differ by at most one shard, and no fewer shards could move to make them so. Carrying out
any part of a plan leaves the plan as it was, so replicas need not act in step.
"""

from collections.abc import Iterable, Sequence


def plan(holders: Sequence[str], members: Iterable[str]) -> list[str]:
    """Given each shard's holder, return the member that should hold it, or "" if there is none."""
    held: dict[str, list[int]] = {member: [] for member in sorted(members)}
    wanted = [""] * len(holders)
    if not held:
        return wanted
    for shard, holder in enumerate(holders):
        if holder in held:
            held[holder].append(shard)
    share, spare = divmod(len(holders), len(held))
    # The larger shares go first to those who would otherwise have to give a shard away.
    larger = set(sorted(held, key=lambda member: len(held[member]) <= share)[:spare])
    takers: list[str] = []
    for member, shards in held.items():
        quota = share + (member in larger)
        for shard in shards[:quota]:
            wanted[shard] = member
        takers += [member] * (quota - len(shards))
    next_taker = iter(takers)
    return [member or next(next_taker) for member in wanted]
