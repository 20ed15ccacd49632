"""The readiness rules, in states that a real control plane passes through too fast to catch."""

import pytest

from controllerkit.variants._rollout import RolloutTracker

QUOTA = {"type": "ReplicaFailure", "status": "True", "message": "exceeded quota: small"}


def obj(uid, owner=None, revision="2", spec=None, **status):
    metadata = {
        "name": uid,
        "uid": uid,
        "generation": 1,
        "annotations": {"deployment.kubernetes.io/revision": revision},
        "ownerReferences": [{"uid": owner}],
    }
    spec = {"replicas": 2, "strategy": {"rollingUpdate": {"maxUnavailable": "25%"}}, **(spec or {})}
    return {"metadata": metadata, "spec": spec, "status": {"observedGeneration": 1, **status}}


def waiting(owner, reason):
    container = {"name": "web", "image": "x:1", "state": {"waiting": {"reason": reason}}}
    return obj("pod", owner, containerStatuses=[container])


@pytest.mark.parametrize(
    ("status", "message"),
    [
        ({"observedGeneration": 0}, "waiting for the Deployment controller to see the change"),
        ({"updatedReplicas": 1}, "1 of 2 new replicas have been updated"),
        ({"replicas": 3}, "1 old replicas are pending termination"),
        ({"availableReplicas": 1}, "1 of 2 updated replicas are available"),
    ],
)
def test_a_rollout_is_ready_only_when_every_count_agrees(status, message):
    done = {"replicas": 2, "updatedReplicas": 2, "availableReplicas": 2}
    assert RolloutTracker().assess(obj("d", **done), [], []).state == "ready"
    rollout = RolloutTracker().assess(obj("d", **done | status), [], [])
    assert (rollout.state, rollout.message) == ("progressing", message)


def test_only_the_newest_revision_can_fail_a_rollout():
    sets = [obj("old", "d", "1", conditions=[QUOTA]), obj("new", "d")]
    assert (
        RolloutTracker().assess(obj("d"), sets, [waiting("old", "ErrImagePull")]).state
        == "progressing"
    )
    assert (
        RolloutTracker().assess(obj("d"), sets, [waiting("new", "ErrImagePull")]).state == "failed"
    )


def test_a_crash_loop_is_named_but_may_yet_pass():
    rollout = RolloutTracker().assess(
        obj("d"), [obj("new", "d")], [waiting("new", "CrashLoopBackOff")]
    )
    assert rollout.state == "progressing"
    assert "CrashLoopBackOff" in rollout.message


def test_a_quota_fails_an_update_that_cannot_start():
    sets = [obj("old", "d", "1"), obj("new", "d", conditions=[QUOTA])]
    assert RolloutTracker().assess(obj("d"), sets, [obj("pod", "old")]).state == "failed"


def test_a_quota_does_not_fail_an_update_that_frees_quota_as_it_goes():
    tracker = RolloutTracker()
    sets = [obj("old", "d", "1"), obj("new", "d", conditions=[QUOTA], replicas=1)]
    for pods in ([obj("a", "old"), obj("b", "new")], [obj("b", "new")]):
        rollout = tracker.assess(obj("d"), sets, pods)
        assert rollout.state == "progressing"
        assert "exceeded quota" in rollout.message
