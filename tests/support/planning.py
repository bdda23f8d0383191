"""Decisions on plain objects, through the code that `berthd plan` and the daemon run."""

import json

import msgspec

from berthd.decide.fit import fit_for
from berthd.explain.plan import finish, offline_session, simulate
from berthd.model.formats.manifests import manifests_in
from berthd.model.formats.times import parse_time
from berthd.model.policy.load import parse_policy
from berthd.state.offline import facts_of

NOW = parse_time("2026-01-15T12:00:00Z")


def session_of(objects, policy="", now=NOW):
    """`policy` is TOML text or a loaded policy."""
    facts = facts_of(manifests_in(json.dumps(list(objects)), "test"), now)
    return offline_session(facts, parse_policy(policy) if isinstance(policy, str) else policy, now)


def plan_of(objects, policy="", now=NOW):
    """What `berthd plan -o json` prints."""
    return msgspec.json.decode(msgspec.json.encode(finish(simulate(session_of(objects, policy, now)))))


def placed(plan):
    return {each["pod"].removeprefix("default/"): each["node"] for each in plan["placements"]}


def fitting_nodes(session, pod_key):
    return [session.table.names[row] for row in fit_for(session, session.snapshot.pod(pod_key)).fitting()]
