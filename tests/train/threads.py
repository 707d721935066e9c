"""Ranks that are threads, for the logic that needs no Ray."""

from concurrent.futures import ThreadPoolExecutor

from glue_ray_magics.train.core.rank import Rank


def on_ranks(size, work):
    ranks = []
    peers = [lambda key, value, to=to: ranks[to].mailbox.put(key, value) for to in range(size)]
    ranks += [Rank(index, peers) for index in range(size)]
    with ThreadPoolExecutor(size) as pool:
        return list(pool.map(work, ranks))
