"""Groups of documents that buckets link, directly or through others. No pair spans two groups."""

import numpy as np

from sgt_ray.pipeline.plan.chunks import slices

LARGEST_GROUP = 2_000_000
"""A larger one is judged in pieces, so that a worker's memory is bounded."""
_DOCUMENTS_IN_A_JOB = 25_000


class Groups:
    """The groups are a union-find that takes many links at a time.

    Each document points at an earlier one, or at itself.
    """

    def __init__(self, documents: int) -> None:
        self._parents = np.arange(documents, dtype=np.uint32)

    def join(self, links: np.ndarray) -> None:
        for some in slices(len(links)):
            left, right = (links[some] >> 32).astype(np.uint32), links[some].astype(np.uint32)
            while len(left):
                left, right = self._roots(left), self._roots(right)
                apart = left != right
                left, right = np.maximum(left, right)[apart], np.minimum(left, right)[apart]
                np.minimum.at(self._parents, left, right)

    def _roots(self, documents: np.ndarray) -> np.ndarray:
        """Give the first document of each one's group.

        Shortening the paths on the way makes a chain take few rounds.
        """
        parents = self._parents
        while not np.array_equal(above := parents[parents[documents]], parents[documents]):
            parents[documents] = above
        return above

    def divided(self) -> tuple[np.ndarray, np.ndarray]:
        """Give the documents that are not alone, in order, and the job that gets each."""
        parents, is_linked = self._parents, np.zeros(len(self._parents), bool)
        for some in slices(len(parents)):
            documents = np.arange(some.start, some.stop, dtype=np.uint32)
            later = documents[parents[some] != documents]
            is_linked[later] = is_linked[self._roots(later)] = True
        members = np.flatnonzero(is_linked).astype(np.uint32)
        roots = parents[members]
        order = np.argsort(roots, kind="stable")
        roots, jobs = roots[order], np.empty(len(members), np.uint32)
        for some in slices(len(members)):
            places = np.arange(some.start, some.stop)
            within = (places - roots.searchsorted(roots[some])) % LARGEST_GROUP
            jobs[order[some]] = (places - within) // _DOCUMENTS_IN_A_JOB
        return members, jobs
